#include "server/exchange/round_policy.h"

#include <algorithm>
#include <utility>

#include "proto/policy.h"

namespace gradwire::server {

RoundPolicy::RoundPolicy(v1::JobPolicy policy, const Membership& membership, JobMetrics& metrics)
    : policy_(std::move(policy)),
      membership_(membership),
      metrics_(metrics),
      quorum_(Quorum(policy_)),
      ranks_(policy_.world_size()) {
  StartRound();
}

void RoundPolicy::StartRound() {
  for (RankState& rank : ranks_) {
    rank.sampled = policy_.participation() == 1;
    rank.pushed = false;
  }
  pushes_ = 0;
  straggler_deadline_ = absl::InfiniteFuture();
}

void RoundPolicy::Refresh(uint64_t round, absl::Time now) {
  std::vector<Presence> presences = membership_.Presences(now);
  presences.resize(std::max(presences.size(), ranks_.size()), Presence::kRemoved);
  policy_ = membership_.policy().value_or(policy_);
  ranks_.resize(presences.size(), {.sampled = false});
  uint32_t needed = 0;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    RankState& state = ranks_[rank];
    state.presence = presences[rank];
    const bool removed = state.presence == Presence::kRemoved;
    state.sampled = !removed && (state.sampled || policy_.participation() == 1);
    needed += removed || state.presence == Presence::kInvited ? 0 : 1;
  }
  policy_.set_world_size(std::max(needed, 1U));
  quorum_ = Quorum(policy_);
  if (pushes_ >= quorum_)
    straggler_deadline_ =
        std::min(straggler_deadline_, now + absl::Seconds(policy_.straggler_seconds()));
  if (policy_.participation() < 1) SampleRanks(round, SampledWorkers(policy_), ranks_);
}

void RoundPolicy::AddPush(uint32_t rank, absl::Time now) {
  // A worker may have been sampled by a server that has since restarted.
  ranks_[rank].pushed = ranks_[rank].sampled = true;
  if (++pushes_ == 1) first_push_time_ = last_push_.time = now;
  last_push_ = {rank, now, now - last_push_.time};
  if (pushes_ == quorum_) straggler_deadline_ = now + absl::Seconds(policy_.straggler_seconds());
}

void RoundPolicy::WithdrawPush(uint32_t rank) {
  ranks_[rank].pushed = false;
  if (--pushes_ < quorum_) straggler_deadline_ = absl::InfiniteFuture();
}

void RoundPolicy::CountRound(const RoundDecision& decision, absl::Time now, double seconds) const {
  metrics_.CountRound(ReasonName(decision.reason),
                      absl::ToDoubleSeconds(now - first_push_time_) + seconds);
  metrics_.CountStraggler(last_push_.rank, last_push_.gap);
  for (uint32_t rank : decision.missing) {
    if (WorthAwaiting(ranks_[rank].presence)) metrics_.CountStraggler(rank, now - last_push_.time);
  }
}

bool RoundPolicy::MayGiveFirstWeights(uint32_t rank) const {
  if (ranks_[rank].presence == Presence::kSilent) return false;
  return rank == 0 || (quorum_ < ranks_.size() && !WorthAwaiting(ranks_[0].presence));
}

}  // namespace gradwire::server
