#include "server/jobs/roster.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "proto/policy.h"

namespace gradwire::server {

absl::StatusOr<v1::SetJobResponse> ChangeRoster(const v1::SetJobRequest& request,
                                                std::span<const Presence> presences,
                                                stored::v1::Job& job) {
  std::set<uint32_t> before;
  for (uint32_t rank = 0; rank < presences.size(); ++rank) {
    if (presences[rank] != Presence::kRemoved) before.insert(rank);
  }
  std::set<uint32_t> ranks = before;
  for (uint32_t rank : request.remove_ranks()) {
    if (!before.contains(rank)) return Invalid("the job has no rank ", rank);
    ranks.erase(rank);
  }
  v1::SetJobResponse change;
  v1::JobPolicy& policy = *change.mutable_policy() = job.policy();
  policy.set_world_size(request.has_world_size() ? request.world_size()
                                                 : static_cast<uint32_t>(ranks.size()));
  if (request.has_min_workers()) policy.set_min_workers(request.min_workers());
  ABSL_RETURN_IF_ERROR(ValidatePolicy(policy));

  std::vector<uint32_t> by_use(ranks.begin(), ranks.end());
  std::ranges::sort(by_use, {}, [&](uint32_t rank) {
    return std::pair(presences[rank] != Presence::kLive, rank);
  });
  for (; ranks.size() > policy.world_size(); by_use.pop_back()) ranks.erase(by_use.back());
  for (uint32_t rank = 0; ranks.size() < policy.world_size(); ++rank) {
    if (before.contains(rank)) continue;
    ranks.insert(rank);
    change.add_added_ranks(rank);
  }

  stored::v1::Roster& roster = *job.mutable_roster();
  roster.set_ranks(std::max(static_cast<uint32_t>(presences.size()), *ranks.rbegin() + 1));
  roster.clear_removed();
  roster.clear_invited();
  for (uint32_t rank = 0; rank < roster.ranks(); ++rank) {
    if (ranks.contains(rank)) {
      if (!before.contains(rank) || presences[rank] == Presence::kInvited) roster.add_invited(rank);
      continue;
    }
    roster.add_removed(rank);
    roster.mutable_holders()->erase(rank);
    if (before.contains(rank)) change.add_removed_ranks(rank);
  }
  *job.mutable_policy() = policy;
  return change;
}

}  // namespace gradwire::server
