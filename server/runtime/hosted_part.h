// The base of the job parts that do work: an exchange, a slice, a table, a publication or a
// meeting. It gives each a strand, its ticks and its description, and moves it out of memory when
// it is idle or room is needed.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

// Thread-safe. The protected calls, and the tasks that are posted, run one at a time.
class HostedPart : public JobPart, public std::enable_shared_from_this<HostedPart> {
 public:
  void Tick(bool idle) final;
  void Close(const absl::Status& status) final;
  void Describe(v1::JobInfo& info) const override;

  bool HoldsMemoryOf(const MemoryBudget& budget) const;
  absl::Time last_used() const { return absl::FromUnixMicros(last_used_micros_); }
  // Moves it to disk on the calling thread, unless it is at work or in use. `attended` says whether
  // its job has live workers.
  bool TryEvict(bool attended);

 protected:
  // `budget` is what its memory counts against, and `what` names it in the errors of loading.
  HostedPart(Runtime& runtime, std::shared_ptr<Job> job, Executor& executor,
             const MemoryBudget* budget = nullptr, std::string what = "");

  // The part lives until the task has run.
  void Post(Task task);
  void NoteUse() { last_used_micros_ = absl::ToUnixMicros(SteadyNow()); }
  // What Describe adds.
  void SetDescription(v1::JobInfo description);

  // Asked after each task.
  virtual bool WantsTicks() const = 0;
  virtual void OnTick() = 0;
  virtual void OnClose(const absl::Status& status) { Unload(status); }

  // The life of a part that can leave memory. It is read from its logs when it is first needed, and
  // dropped when it is idle, when room is needed, after a failed write, and at the end.
  //
  // Says whether its logs held anything.
  virtual absl::StatusOr<bool> Read() { return false; }
  virtual bool InUse(bool /*attended*/) const { return true; }
  // Writes all of it, to logs that do not follow its changes.
  virtual absl::Status Spill() { return absl::OkStatus(); }
  // Frees all that Read or a creation has made, however far that came, and ends any streams.
  virtual void Drop(const absl::Status& /*status*/) {}

  // Brings it into memory, and says whether it exists. If it does not, a `create` makes it.
  absl::StatusOr<bool> Load(const std::function<absl::Status()>& create = nullptr);
  void Unload(const absl::Status& status = absl::OkStatus());
  // Reads it once, so that damage stops the server before it serves. `inspect` sees it in memory.
  absl::Status CheckAtStart(const std::function<void()>& inspect = nullptr);
  absl::StatusOr<std::unique_ptr<Log>> OpenLog(LogKind kind, const std::string& name) const {
    return runtime_.store->OpenLog(job_->generation(), kind, name);
  }

  Runtime& runtime() const { return runtime_; }
  Job& job() const { return *job_; }

 private:
  bool Evict(bool attended);

  Runtime& runtime_;
  const std::shared_ptr<Job> job_;
  const std::shared_ptr<Strand> strand_;
  std::atomic<bool> wants_tick_ = true;
  std::atomic<bool> tick_posted_ = false;
  const MemoryBudget* const budget_;
  const std::string what_;
  std::atomic<bool> loaded_ = false;
  std::atomic<int64_t> last_used_micros_ = 0;

  // Held by each task, and by a thread that evicts the part.
  std::timed_mutex working_;
  std::atomic<std::thread::id> worker_;
  absl::Time next_eviction_ = absl::InfinitePast();

  mutable absl::Mutex description_mutex_;
  v1::JobInfo description_ ABSL_GUARDED_BY(description_mutex_);
};

// Visits each job that the store has, with the names of its logs of that kind.
absl::Status ForEachStoredJob(
    Runtime& runtime, LogKind kind,
    absl::FunctionRef<absl::Status(const std::shared_ptr<Job>&, const std::vector<std::string>&)>
        visit);

}  // namespace gradwire::server
