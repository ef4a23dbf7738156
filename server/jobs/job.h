// A named group of ranks, and what each service keeps for it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/jobs/membership.h"
#include "server/metrics/history.h"
#include "server/metrics/worker_reports.h"

namespace gradwire::server {

// The states of jobs and runs.
inline constexpr std::string_view kTraining = "training";
inline constexpr std::string_view kStopped = "stopped";
inline constexpr std::string_view kFinished = "finished";

// Something that a service keeps for a job, such as one exchange. No call may block.
class JobPart {
 public:
  virtual ~JobPart() = default;
  // Called many times a second. `idle` says that the job has long been without workers.
  virtual void Tick(bool /*idle*/) {}
  // Ends the part's streams with `status`, which is kAborted if the job is deleted or restarted.
  // The part will not be used again.
  virtual void Close(const absl::Status& /*status*/) {}
  virtual void Describe(v1::JobInfo& /*info*/) const {}
};

// Thread-safe.
class Job {
 public:
  Job(const stored::v1::Job& record, absl::Duration lease, Membership::Origin origin,
      absl::Time now);

  const std::string& name() const { return name_; }
  uint64_t generation() const { return generation_; }
  v1::JobPolicy policy() const;
  // The servers that it is spread over, if any. On all but the first it is a copy, without workers.
  std::vector<std::string> shards() const;
  bool is_copy() const { return shard_ > 0; }
  // Whether its exchanges are on their way to other shards.
  bool moving() const { return moving_; }
  void set_moving(bool moving) { moving_ = moving; }
  // Whether nothing would be lost with it.
  bool IsUnused(absl::Time now) const;
  // Whether the latest run of each of its models has ended, and it has no live worker.
  bool IsFinished(absl::Time now) const { return Describe(now).state() == kFinished; }
  // As it is stored.
  stored::v1::Job record() const;
  // Takes the policy, the roster and the shards of a record that has been stored.
  void Change(const stored::v1::Job& record);
  Membership& membership() { return membership_; }
  JobMetrics& metrics() { return metrics_; }
  WorkerReports& reports() { return reports_; }
  const WorkerReports& reports() const { return reports_; }
  const History& history() const { return history_; }
  // What the history would record now.
  History::Point Now() const;

  // The part of that kind and name. If there is none, `make` gets the number of parts of the kind,
  // and makes or refuses it. A kind has one type.
  template <typename Part, typename Make>
  absl::StatusOr<std::shared_ptr<Part>> FindOrAdd(const std::string& kind, const std::string& name,
                                                  Make make) {
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(closed_);
    auto& of_kind = parts_[kind];
    if (const auto found = of_kind.find(name); found != of_kind.end()) {
      return std::static_pointer_cast<Part>(found->second);
    }
    absl::StatusOr<std::shared_ptr<Part>> part = make(of_kind.size());
    if (part.ok()) of_kind[name] = *part;
    return part;
  }

  void RemovePart(const std::string& kind, const std::string& name);

  void Tick(absl::Time now, absl::Duration idle_after);
  // Dismisses the workers with `status`. Parts refer to their job, so this is also what frees both.
  void Close(const absl::Status& status);
  // The status given to Close, or OK.
  absl::Status closed() const;
  // Closes the job if `erase` manages to take it out of the store.
  absl::Status Remove(absl::FunctionRef<absl::Status()> erase, const absl::Status& status);
  // What to tell workers of a failed write: the job's removal, if that was the cause. It may block.
  absl::Status Explain(const absl::Status& failure) const;

  v1::JobInfo Describe(absl::Time now) const;
  void DescribeSites(absl::Time now, v1::JobInfo& info) const;
  // Those of one kind, or all.
  std::vector<std::shared_ptr<JobPart>> Parts(std::string_view only_kind = {}) const;
  std::vector<uint32_t> LiveRanks(absl::Time now) const;

 private:
  const std::string name_;
  const uint64_t generation_;
  std::atomic<uint32_t> shard_ = 0;
  std::atomic<bool> moving_ = false;
  Membership membership_;
  JobMetrics metrics_;
  WorkerReports reports_;
  History history_;
  // Used by Tick alone.
  absl::Time last_attended_;
  absl::Time last_tick_;

  mutable absl::Mutex policy_mutex_;
  v1::JobPolicy policy_ ABSL_GUARDED_BY(policy_mutex_);
  std::vector<std::string> shards_ ABSL_GUARDED_BY(policy_mutex_);
  mutable absl::Mutex removal_mutex_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::map<std::string, std::shared_ptr<JobPart>>> parts_
      ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

// The ranks that any of the job's exchanges or meetings waits for.
std::set<uint32_t> AwaitedRanks(const v1::JobInfo& info);

}  // namespace gradwire::server
