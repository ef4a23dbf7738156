// When a group may go on, and who holds it up: pure functions for every service that waits for
// ranks.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "server/jobs/membership.h"

namespace gradwire::server {

struct RankState {
  Presence presence = Presence::kLive;
  bool sampled = true;
  bool pushed = false;
};

enum class RoundReason : uint8_t {
  kTooFewPushes,        // Waits.
  kAwaitingStragglers,  // Waits.
  kAllPushed,           // Every sampled rank has pushed.
  kRestAreGone,         // The sampled ranks that have not pushed are not live.
  kDeadlinePassed,      // Live ranks are left behind.
};

struct RoundDecision {
  RoundReason reason;
  std::vector<uint32_t> missing;  // The ranks awaited, or those that the round closes without.

  bool closes() const { return reason >= RoundReason::kAllPushed; }
};

// `straggler_deadline` is when a round that has `quorum` pushes stops waiting for the others.
RoundDecision DecideRound(std::span<const RankState> ranks, size_t quorum,
                          absl::Time straggler_deadline, absl::Time now);

// A label such as "deadline_passed".
std::string_view ReasonName(RoundReason reason);

// Marks further ranks as sampled until `count` sampled ranks are live or have pushed. The order in
// which ranks are drawn depends only on the round, so a recovered server draws the same ones.
void SampleRanks(uint64_t round, size_t count, std::span<RankState> ranks);

std::string_view PresenceName(Presence presence);
// For example "rank 2 (live), rank 3 (not joined)".
std::string DescribeRanks(std::span<const uint32_t> which, std::span<const RankState> ranks);

}  // namespace gradwire::server
