// The base of the job parts that do work: an exchange, a slice, a table, a publication or a
// meeting. It gives each a strand, its ticks and its description, and moves it out of memory when
// it is idle or room is needed.
#pragma once

#include <atomic>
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
  HostedPart(Runtime& runtime, std::shared_ptr<Job> job, Executor& executor);

  // The part lives until the task has run.
  void Post(Task task);
  void NoteUse() { last_used_micros_ = absl::ToUnixMicros(SteadyNow()); }
  // What Describe adds.
  void SetDescription(v1::JobInfo description);

  // Asked after each task.
  virtual bool WantsTicks() const = 0;
  virtual void OnTick() = 0;
  virtual void OnClose(const absl::Status& status) = 0;

  // For a part that can leave memory. It calls NoteLoaded and NoteUnloaded whenever it moves.
  virtual bool InUse(bool /*attended*/) const { return true; }
  virtual absl::Status MoveToDisk() { return absl::OkStatus(); }
  void NoteLoaded(const MemoryBudget& budget);
  void NoteUnloaded();
  // The outcome of reading the part at the server's start. One that does not fit in memory is only
  // reported, since the other jobs can go on.
  absl::Status AfterRecovery(const absl::Status& loaded) const;

  Runtime& runtime() const { return runtime_; }
  Job& job() const { return *job_; }

 private:
  bool Evict(bool attended);

  Runtime& runtime_;
  const std::shared_ptr<Job> job_;
  const std::shared_ptr<Strand> strand_;
  std::atomic<bool> wants_tick_ = true;
  std::atomic<bool> tick_posted_ = false;
  std::atomic<const MemoryBudget*> budget_ = nullptr;  // Null while it is not in memory.
  std::atomic<int64_t> last_used_micros_ = 0;

  // Held by each task, and by a thread that evicts the part.
  std::timed_mutex working_;
  std::atomic<std::thread::id> worker_;
  absl::Time next_eviction_ = absl::InfinitePast();

  mutable absl::Mutex description_mutex_;
  v1::JobInfo description_ ABSL_GUARDED_BY(description_mutex_);
};

}  // namespace gradwire::server
