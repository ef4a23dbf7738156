#include "server/jobs/job_table.h"

#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "proto/policy.h"
#include "server/jobs/roster.h"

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

std::shared_ptr<Job> JobTable::Add(const stored::v1::Job& record, Membership::Origin origin) {
  auto job = std::make_shared<Job>(record, lease_, origin, SteadyNow());
  const absl::MutexLock lock(mutex_);
  return jobs_[job->name()] = job;
}

void JobTable::Recover() {
  for (const stored::v1::Job& record : store_.recovered_jobs())
    Add(record, Membership::Origin::kRecovered);
}

absl::StatusOr<std::shared_ptr<Job>> JobTable::Create(stored::v1::Job record) {
  record.set_generation(RandomId());
  ABSL_RETURN_IF_ERROR(InContext("the server cannot store the job", store_.WriteJob(record)));
  LOG(INFO) << "job " << Quote(record.name()) << " starts, for " << record.policy().world_size()
            << " workers";
  return Add(record, Membership::Origin::kNew);
}

absl::Status JobTable::CheckWorldSize(uint32_t world_size) const {
  if (world_size <= limits_.max_workers) return absl::OkStatus();
  return OverLimit("a world_size of ", world_size, " is over the server's --max-workers of ",
                   limits_.max_workers);
}

absl::StatusOr<std::shared_ptr<Job>> JobTable::Admit(const v1::Join& join) {
  ABSL_RETURN_IF_ERROR(ValidateJoin(join));
  absl::StatusOr<std::shared_ptr<Job>> job = Find(join.job(), join.generation());
  if (job.ok()) {
    v1::JobPolicy expected = (*job)->policy();
    // What an admin has set holds, and workers keep the settings that they were started with.
    if ((*job)->membership().min_workers()) {
      expected.set_world_size(join.policy().world_size());
      expected.set_min_workers(join.policy().min_workers());
    }
    const absl::Status same = CheckSamePolicy(expected, join.policy());
    if (!same.ok()) {
      return Refused("this worker does not match job ", Quote(join.job()), ": ", same.message());
    }
  }
  if (job.ok() || join.generation() != 0) return job;
  ABSL_RETURN_IF_ERROR(CheckWorldSize(join.policy().world_size()));
  if (All().size() >= limits_.max_jobs) {
    return OverLimit("the server is at its --max-jobs of ", limits_.max_jobs,
                     "; delete a job with gradwire-jobs");
  }
  stored::v1::Job record;
  record.set_name(join.job());
  *record.mutable_policy() = join.policy();
  return Create(std::move(record));
}

absl::StatusOr<Membership::Ticket> JobTable::Seat(Job& job, const v1::Join& join,
                                                  const std::string& site) {
  Membership& membership = job.membership();
  const stored::v1::Job before = job.record();
  ABSL_ASSIGN_OR_RETURN(
      const Membership::Ticket ticket,
      membership.Join(join.has_rank() ? std::optional(join.rank()) : std::nullopt,
                      join.incarnation(), SteadyNow(), site, join.policy().world_size()));
  const auto holder = before.roster().holders().find(ticket.rank);
  if ((holder != before.roster().holders().end() ? holder->second : "") == site &&
      !std::ranges::binary_search(before.roster().invited(), ticket.rank)) {
    return ticket;
  }
  const absl::Status stored = store_.UpdateJob(job.record());
  if (stored.ok()) return ticket;
  membership.Leave(ticket, Membership::Departure::kAnnounced);
  job.Change(before);
  return InContext("the server cannot store the job", stored);
}

void JobTable::FreeRanksOfOthersThan(std::span<const v1::Identity> sites) {
  std::set<std::pair<std::string, std::string>> known;
  for (const v1::Identity& site : sites) known.emplace(site.job(), site.name());
  for (const auto& job : All()) {
    job->membership().FreeRanksOf(
        [&](const std::string& site) { return !known.contains({job->name(), site}); });
  }
}

absl::StatusOr<v1::SetJobResponse> JobTable::Set(const v1::SetJobRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, Find(request.job()));
  ABSL_RETURN_IF_ERROR(CheckWorldSize(request.world_size()));
  stored::v1::Job record = job->record();
  ABSL_ASSIGN_OR_RETURN(v1::SetJobResponse change,
                        ChangeRoster(request, job->membership().Presences(SteadyNow()), record));
  if (!(change.added_ranks().empty() && change.removed_ranks().empty()) &&
      !(job->Parts("meeting").empty() && job->Parts("topology").empty())) {
    return Refused("job ", Quote(job->name()),
                   " averages with neighbours or routes over its group, which needs fixed ranks");
  }
  ABSL_RETURN_IF_ERROR(InContext("the server cannot store the job", store_.UpdateJob(record)));
  job->Change(record);
  return change;
}

absl::Status JobTable::Restart(const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Job> old, Find(name));
  return old->Remove([&] { return Create(old->record()).status(); },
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
