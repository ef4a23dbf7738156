// All the jobs of a server.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/policy.h"
#include "server/config/limits.h"
#include "server/jobs/job.h"
#include "server/storage/store.h"

namespace gradwire::server {

class JobTable {
 public:
  // The arguments outlive the table.
  JobTable(Store& store, const Limits& limits, absl::Duration lease);

  // These are thread-safe and do not block. A `generation` other than 0 must be the job's.
  absl::StatusOr<std::shared_ptr<Job>> Find(const std::string& name, uint64_t generation = 0) const;
  std::vector<std::shared_ptr<Job>> All() const;

  // These use the store, and must be called one at a time.
  void Recover();
  // Finds or creates the job that `join` asks for, and refuses another policy than the job's.
  // `allowed` is null, or the only shards that this caller may make the server connect to.
  absl::StatusOr<std::shared_ptr<Job>> Admit(const v1::Join& join,
                                             const Addresses* allowed = nullptr);
  // Gives the worker its rank, and stores which site holds that. See Membership::Join.
  absl::StatusOr<Membership::Ticket> Seat(Job& job, const v1::Join& join, const std::string& site);
  void FreeRanksOfOthersThan(std::span<const v1::Identity> sites);
  absl::StatusOr<v1::SetJobResponse> Set(const v1::SetJobRequest& request);
  absl::Status Restart(const std::string& name);
  absl::Status Delete(const std::string& name);
  absl::Status SetShards(Job& job, const std::vector<std::string>& servers);
  // Makes or updates this shard's copy of another server's job.
  absl::Status AdoptCopy(const stored::v1::Job& record);
  // Like Find, but refuses a copy. Thread-safe.
  absl::StatusOr<std::shared_ptr<Job>> FindOwn(const std::string& name,
                                               uint64_t generation = 0) const;

 private:
  absl::StatusOr<std::shared_ptr<Job>> Create(stored::v1::Job record);
  absl::Status Update(Job& job, const stored::v1::Job& record);
  absl::Status CheckRoomForJob() const;
  absl::Status AgreeOnPolicy(Job& job, const v1::JobPolicy& wanted);
  absl::Status CheckWorldSize(uint32_t world_size) const;
  std::shared_ptr<Job> Add(const stored::v1::Job& record, Membership::Origin origin);

  Store& store_;
  const Limits& limits_;
  const absl::Duration lease_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
