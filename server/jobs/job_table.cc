#include "server/jobs/job_table.h"

#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "proto/policy.h"

namespace gradwire::server {

JobTable::JobTable(Store& store, const Limits& limits, absl::Duration lease)
    : store_(store), limits_(limits), lease_(lease) {}

absl::StatusOr<std::shared_ptr<Job>> JobTable::Find(const std::string& name,
                                                    uint64_t generation) const {
  const absl::ReaderMutexLock lock(mutex_);
  const auto found = jobs_.find(name);
  if (generation != 0 && (found == jobs_.end() || found->second->generation() != generation)) {
    return absl::NotFoundError(
        absl::StrCat("the server has lost job ", Quote(name),
                     ": it came back without its state, or the job was deleted or restarted"));
  }
  if (found == jobs_.end()) return absl::NotFoundError("there is no job " + Quote(name));
  return found->second;
}

std::vector<std::shared_ptr<Job>> JobTable::All() const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<std::shared_ptr<Job>> jobs;
  for (const auto& [name, job] : jobs_) jobs.push_back(job);
  return jobs;
}

std::shared_ptr<Job> JobTable::Add(stored::v1::Job record, Membership::Origin origin) {
  auto job = std::make_shared<Job>(std::move(record), lease_, origin, SteadyNow());
  const absl::MutexLock lock(mutex_);
  return jobs_[job->name()] = job;
}

void JobTable::Recover() {
  for (const stored::v1::Job& record : store_.recovered_jobs())
    Add(record, Membership::Origin::kRecovered);
}

absl::StatusOr<std::shared_ptr<Job>> JobTable::Create(const std::string& name,
                                                      const v1::JobPolicy& policy) {
  stored::v1::Job record;
  record.set_name(name);
  record.set_generation(RandomId());
  *record.mutable_policy() = policy;
  ABSL_RETURN_IF_ERROR(InContext("the server cannot store the job", store_.WriteJob(record)));
  LOG(INFO) << "job " << Quote(name) << " starts, for " << policy.world_size() << " workers";
  return Add(std::move(record), Membership::Origin::kNew);
}

absl::StatusOr<std::shared_ptr<Job>> JobTable::Admit(const v1::Join& join) {
  ABSL_RETURN_IF_ERROR(ValidateJoin(join));
  absl::StatusOr<std::shared_ptr<Job>> job = Find(join.job(), join.generation());
  if (job.ok()) {
    const absl::Status same = CheckSamePolicy((*job)->policy(), join.policy());
    if (!same.ok()) {
      return Refused("this worker does not match job ", Quote(join.job()), ": ", same.message());
    }
  }
  if (job.ok() || join.generation() != 0) return job;
  if (join.policy().world_size() > limits_.max_workers) {
    return OverLimit("a world_size of ", join.policy().world_size(),
                     " is over the server's --max-workers of ", limits_.max_workers);
  }
  if (All().size() >= limits_.max_jobs) {
    return OverLimit("the server is at its --max-jobs of ", limits_.max_jobs,
                     "; delete a job with gradwire-jobs");
  }
  return Create(join.job(), join.policy());
}

absl::Status JobTable::Restart(const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Job> old, Find(name));
  return old->Remove([&] { return Create(name, old->policy()).status(); },
                     absl::AbortedError(absl::StrCat("job ", Quote(name), " was restarted")));
}

absl::Status JobTable::Delete(const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Find(name));
  ABSL_RETURN_IF_ERROR(job->Remove(
      [&] { return InContext("the server cannot delete the job", store_.DeleteJob(name)); },
      absl::AbortedError(absl::StrCat("job ", Quote(name), " was deleted"))));
  LOG(INFO) << "job " << Quote(name) << " is deleted";
  const absl::MutexLock lock(mutex_);
  jobs_.erase(name);
  return absl::OkStatus();
}

}  // namespace gradwire::server
