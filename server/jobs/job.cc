#include "server/jobs/job.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "server/jobs/quorum.h"

namespace gradwire::server {

Job::Job(const stored::v1::Job& record, absl::Duration lease, Membership::Origin origin,
         absl::Time now)
    : name_(record.name()),
      generation_(record.generation()),
      membership_(record.policy().world_size(), lease, origin),
      metrics_(name_),
      reports_(metrics_),
      last_attended_(now),
      last_tick_(now) {
  Change(record);
}

v1::JobPolicy Job::policy() const {
  const absl::ReaderMutexLock lock(policy_mutex_);
  return policy_;
}

std::vector<std::string> Job::shards() const {
  const absl::ReaderMutexLock lock(policy_mutex_);
  return shards_;
}

bool Job::IsUnused(absl::Time now) const {
  return Parts().size() == Parts("mirrors").size() && LiveRanks(now).empty();
}

stored::v1::Job Job::record() const {
  stored::v1::Job record;
  record.set_name(name_);
  record.set_generation(generation_);
  *record.mutable_policy() = policy();
  *record.mutable_roster() = membership_.roster();
  for (std::string& server : shards()) record.add_shards(std::move(server));
  record.set_shard(shard_);
  return record;
}

void Job::Change(const stored::v1::Job& record) {
  membership_.SetRoster(record.roster(), record.policy());
  for (uint32_t rank : record.roster().removed()) {
    metrics_.sites().Forget(rank);
    reports_.Forget(rank);
  }
  const absl::MutexLock lock(policy_mutex_);
  policy_ = record.policy();
  shards_.assign(record.shards().begin(), record.shards().end());
  shard_ = record.shard();
}

std::vector<std::shared_ptr<JobPart>> Job::Parts(std::string_view only_kind) const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<std::shared_ptr<JobPart>> parts;
  for (const auto& [kind, of_kind] : parts_) {
    if (!only_kind.empty() && kind != only_kind) continue;
    for (const auto& [name, part] : of_kind) parts.push_back(part);
  }
  return parts;
}

void Job::RemovePart(const std::string& kind, const std::string& name) {
  const absl::MutexLock lock(mutex_);
  parts_[kind].erase(name);
}

std::vector<uint32_t> Job::LiveRanks(absl::Time now) const {
  if (is_copy()) return {};
  const std::vector<Presence> presences = membership_.Presences(now);
  std::vector<uint32_t> live;
  for (uint32_t rank = 0; rank < presences.size(); ++rank) {
    if (presences[rank] == Presence::kLive) live.push_back(rank);
  }
  return live;
}

History::Point Job::Now() const {
  return {0, reports_.Mean(v1::MEASURE_LOSS).value_or(NAN), metrics_.UpdateBits(),
          metrics_.DenseUpdateBits()};
}

void Job::Tick(absl::Time now, absl::Duration idle_after) {
  const size_t live = LiveRanks(now).size();
  if (!is_copy()) metrics_.SetWorkers(policy().world_size(), live, membership_.CountLost(now));
  reports_.Publish();
  if (live > 0) {
    last_attended_ = now;
    history_.Add(now - last_tick_, Now());
  }
  last_tick_ = now;
  for (const auto& part : Parts()) part->Tick(now - last_attended_ >= idle_after);
}

void Job::Close(const absl::Status& status) {
  decltype(parts_) parts;
  {
    const absl::MutexLock lock(mutex_);
    closed_ = status;
    parts.swap(parts_);
  }
  for (const auto& [kind, of_kind] : parts) {
    for (const auto& [name, part] : of_kind) part->Close(status);
  }
}

absl::Status Job::closed() const {
  const absl::ReaderMutexLock lock(mutex_);
  return closed_;
}

absl::Status Job::Remove(absl::FunctionRef<absl::Status()> erase, const absl::Status& status) {
  const absl::MutexLock lock(removal_mutex_);
  ABSL_RETURN_IF_ERROR(erase());
  Close(status);
  return absl::OkStatus();
}

absl::Status Job::Explain(const absl::Status& failure) const {
  const absl::MutexLock lock(removal_mutex_);
  absl::Status cause = closed();
  cause.Update(failure);
  return cause;
}

v1::JobInfo Job::Describe(absl::Time now) const {
  v1::JobInfo info;
  info.set_name(name());
  info.set_generation(generation());
  *info.mutable_policy() = policy();
  for (uint32_t rank : LiveRanks(now)) info.add_live_ranks(rank);
  *info.mutable_removed_ranks() = membership_.roster().removed();
  for (std::string& server : shards()) info.add_shards(std::move(server));
  info.set_shard(shard_);
  for (const auto& part : Parts()) part->Describe(info);
  std::set<std::string_view> states;
  for (const v1::RunInfo& run : info.runs()) {
    if (!run.earlier() && run.kind() == v1::EXCHANGE_KIND_WEIGHTS) states.insert(run.state());
  }
  info.set_state(!info.live_ranks().empty()      ? kTraining
                 : states == std::set{kFinished} ? kFinished
                                                 : kStopped);
  return info;
}

void Job::DescribeSites(absl::Time now, v1::JobInfo& info) const {
  if (is_copy()) return;
  const std::vector<Presence> presences = membership_.Presences(now);
  for (uint32_t rank = 0; rank < presences.size(); ++rank) {
    if (presences[rank] == Presence::kRemoved) continue;
    v1::SiteInfo& site = *info.add_sites();
    site.set_rank(rank);
    site.set_name(membership_.HolderOf(rank));
    site.set_presence(PresenceName(presences[rank]));
  }
  metrics_.sites().Describe(info);
}

std::set<uint32_t> AwaitedRanks(const v1::JobInfo& info) {
  std::set<uint32_t> ranks;
  for (const v1::ExchangeInfo& exchange : info.exchanges()) {
    // An exchange that nobody has pushed to is at rest, and waits for no one in particular.
    if (!exchange.waiting()) continue;
    ranks.insert(exchange.awaited_ranks().begin(), exchange.awaited_ranks().end());
  }
  for (const v1::MeetingInfo& meeting : info.meetings()) {
    ranks.insert(meeting.awaited_ranks().begin(), meeting.awaited_ranks().end());
  }
  return ranks;
}

}  // namespace gradwire::server
