// How a worker heeds Result.most_steps: it waits for its round once it has taken that many steps.
// The wait is short, because the slower rank may itself be waiting for this one, as at a barrier of
// the user's own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/time/time.h"
#include "worker/client/exchange/round_client.h"

namespace gradwire::client {

// Not thread-safe.
class StepLimit {
 public:
  // A rank with `company` is limited from the start. A short run could otherwise be over there
  // before its data are seen to differ.
  StepLimit(uint64_t local_steps, bool company) : local_steps_(local_steps) {
    constexpr uint32_t kFirstSteps = 32;
    if (company) most_steps_ = kFirstSteps;
  }

  // A round in which a wait was in vain says nothing of how long rounds take, and the next is timed
  // without one.
  void NoteRound(const RoundCost& cost) {
    const bool in_vain = std::exchange(in_vain_, false);
    most_steps_ = in_vain ? std::nullopt : cost.most_steps;
    least_steps_ = cost.least_steps;
    has_had_round_ = true;
    if (cost.in_flight && !in_vain)
      in_flight_ = (3 * in_flight_.value_or(*cost.in_flight) + *cost.in_flight) / 4;
  }
  void NoteWaitInVain() { in_vain_ = true; }

  bool Suffice(uint64_t steps) const { return steps >= least_steps_; }
  bool Reached(uint64_t steps) const {
    return most_steps_ && steps >= std::max<uint64_t>(*most_steps_, local_steps_);
  }
  // How long to wait for the round before a step that would reach the limit.
  absl::Duration patience() const {
    // A busy machine pauses a process for longer than the rounds of a fast link take.
    constexpr absl::Duration kLeast = absl::Milliseconds(250);
    // Programs that are started together take their first steps up to about this far apart.
    constexpr absl::Duration kAtStart = absl::Seconds(2);
    if (in_vain_) return absl::ZeroDuration();
    if (!has_had_round_) return kAtStart;
    return std::max(kLeast, 4 * in_flight_.value_or(absl::ZeroDuration()));
  }

 private:
  const uint64_t local_steps_;
  uint32_t least_steps_ = 0;
  std::optional<uint32_t> most_steps_;
  bool has_had_round_ = false;
  std::optional<absl::Duration> in_flight_;  // The usual time from a push to its result.
  bool in_vain_ = false;
};

}  // namespace gradwire::client
