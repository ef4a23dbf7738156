// A named group of ranks, and what each service keeps for it.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/metrics/metrics.h"
#include "server/runtime/membership.h"

namespace gradwire::server {

// Something that a service keeps for a job, such as one exchange. No call may block.
class JobPart {
 public:
  virtual ~JobPart() = default;
  // Called many times a second. `idle` says that the job has long been without workers.
  virtual void Tick(bool idle) = 0;
  // Ends the part's streams with `status`. The part will not be used again.
  virtual void Close(const absl::Status& status) = 0;
  virtual void Describe(v1::JobInfo& info) const = 0;
};

// Thread-safe.
class Job {
 public:
  Job(stored::v1::Job record, absl::Duration lease, Membership::Origin origin, absl::Time now);

  const std::string& name() const { return record_.name(); }
  uint64_t generation() const { return record_.generation(); }
  const v1::JobPolicy& policy() const { return record_.policy(); }
  Membership& membership() { return membership_; }
  JobMetrics& metrics() { return metrics_; }

  // The part called `key`. If there is none, `make` gets the number of parts and makes or refuses
  // it.
  absl::StatusOr<std::shared_ptr<JobPart>> FindOrAddPart(
      const std::string& key,
      absl::FunctionRef<absl::StatusOr<std::shared_ptr<JobPart>>(size_t parts)> make);

  void Tick(absl::Time now, absl::Duration idle_after);
  // Dismisses the workers with `status`. Parts refer to their job, so this is also what frees both.
  void Close(const absl::Status& status);
  // The status given to Close, or OK.
  absl::Status closed() const;

  v1::JobInfo Describe(absl::Time now) const;

 private:
  std::vector<std::shared_ptr<JobPart>> Parts() const;
  std::vector<uint32_t> LiveRanks(absl::Time now) const;

  const stored::v1::Job record_;
  Membership membership_;
  JobMetrics metrics_;
  absl::Time last_attended_;  // Used by Tick alone.

  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<JobPart>> parts_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
