// A participant's rounds under explicit settings, which the caller's calls start and finish. The
// functions are Exchange's, which has their contracts.
#pragma once

#include "worker/client/exchange/participant.h"

namespace gradwire::client::explicit_rounds {

// What a step takes besides StepOptions.
struct StepFacts {
  bool last = false;     // No step follows.
  bool neutral = false;  // As in Push.
  uint64_t steps = 1;
  uint64_t data_size = 0;
};

struct Synced {
  std::optional<RoundOutcome> outcome;  // Of a round that it finished.
  bool kept_local_steps = false;
};

absl::Status ExamplesInVote();

// With kLocalSteps, the model keeps what it has beyond the published weights, unless that has been
// pushed by a later process of this rank.
absl::StatusOr<Synced> Sync(Participant& participant, std::span<Slot> slots,
                            ModelState state = ModelState::kUnknown);
absl::StatusOr<RoundOutcome> Step(Participant& participant, std::span<Slot> slots,
                                  const StepOptions& options, StepFacts facts = {});
absl::StatusOr<std::optional<RoundOutcome>> StepAhead(Participant& participant,
                                                      std::span<Slot> slots,
                                                      const StepOptions& options,
                                                      StepFacts facts = {});
absl::StatusOr<RoundOutcome> Skip(Participant& participant, std::span<Slot> slots,
                                  const std::string& reason);
// Takes part in a round as a rank that has shared its last step.
absl::Status Idle(Participant& participant, std::span<Slot> slots);
absl::Status AwaitTurn(Participant& participant, std::span<Slot> slots, uint64_t until_round);
// Waits until every rank has an update for the next round, and says whether one has asked to skip
// it. A rank that has pushed counts as having one, so a rank that is restarted can always ask
// again.
absl::StatusOr<bool> OthersSkip(Participant& participant);

}  // namespace gradwire::client::explicit_rounds
