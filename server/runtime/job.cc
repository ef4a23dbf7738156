#include "server/runtime/job.h"

#include <utility>

#include "absl/status/status_macros.h"

namespace gradwire::server {

Job::Job(stored::v1::Job record, absl::Duration lease, Membership::Origin origin, absl::Time now)
    : record_(std::move(record)),
      membership_(record_.policy().world_size(), lease, origin),
      metrics_(record_.name()),
      last_attended_(now) {}

absl::StatusOr<std::shared_ptr<JobPart>> Job::FindOrAddPart(
    const std::string& key,
    absl::FunctionRef<absl::StatusOr<std::shared_ptr<JobPart>>(size_t parts)> make) {
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(closed_);
  if (const auto found = parts_.find(key); found != parts_.end()) return found->second;
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<JobPart> part, make(parts_.size()));
  return parts_[key] = std::move(part);
}

std::vector<std::shared_ptr<JobPart>> Job::Parts() const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<std::shared_ptr<JobPart>> parts;
  for (const auto& [key, part] : parts_) parts.push_back(part);
  return parts;
}

std::vector<uint32_t> Job::LiveRanks(absl::Time now) const {
  const std::vector<Presence> presences = membership_.Presences(now);
  std::vector<uint32_t> live;
  for (uint32_t rank = 0; rank < presences.size(); ++rank) {
    if (presences[rank] == Presence::kLive) live.push_back(rank);
  }
  return live;
}

void Job::Tick(absl::Time now, absl::Duration idle_after) {
  const size_t live = LiveRanks(now).size();
  metrics_.SetLiveWorkers(live);
  if (live > 0) last_attended_ = now;
  for (const auto& part : Parts()) part->Tick(now - last_attended_ >= idle_after);
}

void Job::Close(const absl::Status& status) {
  std::map<std::string, std::shared_ptr<JobPart>> parts;
  {
    const absl::MutexLock lock(mutex_);
    closed_ = status;
    parts.swap(parts_);
  }
  for (const auto& [key, part] : parts) part->Close(status);
}

absl::Status Job::closed() const {
  const absl::ReaderMutexLock lock(mutex_);
  return closed_;
}

v1::JobInfo Job::Describe(absl::Time now) const {
  v1::JobInfo info;
  info.set_name(name());
  info.set_generation(generation());
  *info.mutable_policy() = policy();
  for (uint32_t rank : LiveRanks(now)) info.add_live_ranks(rank);
  for (const auto& part : Parts()) part->Describe(info);
  return info;
}

}  // namespace gradwire::server
