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

namespace {

bool NeedsFixedRanks(const Job& job) {
  return !job.Parts("meeting").empty() || !job.Parts("topology").empty();
}

}  // namespace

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

absl::StatusOr<std::shared_ptr<Job>> JobTable::FindOwn(const std::string& name,
                                                       uint64_t generation) const {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Job> job, Find(name, generation));
  if (!job->is_copy()) return job;
  return Refused("job ", Quote(name), " runs on ", DescribeShards(job->record().shards()),
                 ", in that order, and this server is not the first of them");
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

absl::Status JobTable::CheckRoomForJob() const {
  const std::vector<std::shared_ptr<Job>> jobs = All();
  const auto counts = [now = SteadyNow()](const auto& job) {
    return !job->is_copy() && !job->IsFinished(now);
  };
  if (jobs.size() < limits_.max_jobs ||
      std::cmp_less(std::ranges::count_if(jobs, counts), limits_.max_jobs))
    return absl::OkStatus();
  return OverLimit("the server is at its --max-jobs of ", limits_.max_jobs,
                   "; delete a job with gradwire-jobs");
}

// The next run of a finished job may have other ranks.
absl::Status JobTable::AgreeOnPolicy(Job& job, const v1::JobPolicy& wanted) {
  v1::JobPolicy expected = job.policy();
  // What an admin has set holds, and workers keep the settings that they were started with.
  if (job.membership().set_by_admin()) {
    expected.set_world_size(wanted.world_size());
    expected.set_min_workers(wanted.min_workers());
  }
  const absl::Status same = CheckSamePolicy(expected, wanted);
  if (same.ok()) return absl::OkStatus();
  if (job.membership().set_by_admin() || NeedsFixedRanks(job) || !job.IsFinished(SteadyNow()))
    return Refused("this worker does not match job ", Quote(job.name()), ": ", same.message());
  ABSL_RETURN_IF_ERROR(CheckWorldSize(wanted.world_size()));
  stored::v1::Job record = job.record();
  *record.mutable_policy() = wanted;
  return Update(job, record);
}

absl::StatusOr<std::shared_ptr<Job>> JobTable::Admit(const v1::Join& join,
                                                     const Addresses* allowed) {
  ABSL_RETURN_IF_ERROR(ValidateJoin(join));
  const bool may_choose = allowed == nullptr || std::ranges::equal(*allowed, join.shards());
  absl::StatusOr<std::shared_ptr<Job>> job = FindOwn(join.job(), join.generation());
  if (absl::IsFailedPrecondition(job.status())) return job;
  if (job.ok()) {
    if ((*job)->moving()) return absl::UnavailableError("the job is being moved to other shards");
    ABSL_RETURN_IF_ERROR(AgreeOnPolicy(**job, join.policy()));
    if (std::ranges::equal((*job)->shards(), join.shards())) return job;
    // A job that holds nothing yet may take another list, so that a mistyped one can be mended.
    if (!may_choose || !(*job)->IsUnused(SteadyNow())) {
      return Refused("this worker does not match job ", Quote(join.job()), ": it names ",
                     DescribeShards(join.shards()), ", and the job runs on ",
                     DescribeShards((*job)->record().shards()));
    }
    ABSL_RETURN_IF_ERROR(SetShards(**job, {join.shards().begin(), join.shards().end()}));
  }
  if (job.ok() || join.generation() != 0) return job;
  if (!may_choose) {
    return absl::PermissionDeniedError(
        absl::StrCat("this worker names ", DescribeShards(join.shards()),
                     ", and its token was made for ", DescribeShards(*allowed)));
  }
  ABSL_RETURN_IF_ERROR(CheckWorldSize(join.policy().world_size()));
  ABSL_RETURN_IF_ERROR(CheckRoomForJob());
  stored::v1::Job record;
  record.set_name(join.job());
  *record.mutable_policy() = join.policy();
  *record.mutable_shards() = join.shards();
  return Create(std::move(record));
}

absl::Status JobTable::Update(Job& job, const stored::v1::Job& record) {
  ABSL_RETURN_IF_ERROR(job.closed());
  ABSL_RETURN_IF_ERROR(InContext("the server cannot store the job", store_.UpdateJob(record)));
  job.Change(record);
  return absl::OkStatus();
}

absl::Status JobTable::SetShards(Job& job, const std::vector<std::string>& servers) {
  stored::v1::Job record = job.record();
  record.mutable_shards()->Assign(servers.begin(), servers.end());
  return Update(job, record);
}

absl::Status JobTable::AdoptCopy(const stored::v1::Job& record) {
  ABSL_RETURN_IF_ERROR(ValidateName("job", record.name()));
  ABSL_RETURN_IF_ERROR(ValidatePolicy(record.policy()));
  ABSL_RETURN_IF_ERROR(ValidateShards(record.shards()));
  ABSL_RETURN_IF_ERROR(
      CheckWorldSize(std::max(record.policy().world_size(), record.roster().ranks())));
  if (record.shard() == 0 || std::cmp_greater_equal(record.shard(), record.shards_size()) ||
      record.generation() == 0)
    return Invalid("there is no such shard");
  const std::shared_ptr<Job> old = Find(record.name()).value_or(nullptr);
  const auto write = [&] {
    return InContext("the server cannot store the job", store_.WriteJob(record));
  };
  if (!old) {
    ABSL_RETURN_IF_ERROR(write());
  } else if (old->generation() == record.generation()) {
    const bool twice = !old->is_copy() || (std::ranges::equal(old->shards(), record.shards()) &&
                                           old->record().shard() != record.shard());
    return twice ? Refused("it is listed twice, under two addresses") : Update(*old, record);
  } else if (old->IsUnused(SteadyNow()) ||
             (old->is_copy() && old->shards()[0] == record.shards(0))) {
    ABSL_RETURN_IF_ERROR(old->Remove(
        write, absl::AbortedError(absl::StrCat("job ", Quote(record.name()), " was restarted"))));
  } else {
    return Refused("it has another job named ", Quote(record.name()), ", which runs on ",
                   DescribeShards(old->record().shards()));
  }
  Add(record, Membership::Origin::kNew);
  return absl::OkStatus();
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
  membership.Leave(ticket, Membership::Departure::kFailed);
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
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Job> job, FindOwn(request.job()));
  ABSL_RETURN_IF_ERROR(CheckWorldSize(request.world_size()));
  stored::v1::Job record = job->record();
  ABSL_ASSIGN_OR_RETURN(v1::SetJobResponse change,
                        ChangeRoster(request, job->membership().Presences(SteadyNow()), record));
  if (!(change.added_ranks().empty() && change.removed_ranks().empty()) && NeedsFixedRanks(*job)) {
    return Refused("job ", Quote(job->name()),
                   " averages with neighbours or routes over its group, which needs fixed ranks");
  }
  ABSL_RETURN_IF_ERROR(Update(*job, record));
  return change;
}

absl::Status JobTable::Restart(const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Job> old, FindOwn(name));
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
