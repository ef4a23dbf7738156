// A Replica's rounds under Auto: asks a Pacer when and how much, and the rule for its constants,
// and has the participant carry that out.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "gradwire/training.h"
#include "worker/client/exchange/pacer.h"
#include "worker/client/exchange/participant.h"
#include "worker/client/exchange/step_limit.h"

namespace gradwire::client {

// The calls are Replica's, which has their contracts. Not thread-safe.
class AutoRounds {
 public:
  // The steps since the last round.
  struct Steps {
    uint64_t count = 0;
    uint64_t examples = 0;
    bool counted = false;  // Whether the user has given them.
  };

  // `participant` outlives it.
  AutoRounds(Participant& participant, const TrainingOptions& options,
             std::function<void(std::string_view)> on_choice);

  // Call after every step.
  void NoteStep(std::span<const Slot> model);
  bool Due(uint64_t steps) const;
  // Call last in every step, with the steps since the last round. It may wait for a slower rank.
  absl::Status KeepInStep(uint64_t steps);

  // Says whether the steps are still to be shared.
  absl::StatusOr<bool> Sync(std::span<Slot> model, bool has_steps);
  // Waits for the round in flight, so that a step or finishing (`last`) can run the next. False
  // if the step is to go without, because a rank that the round needs is waiting for this one.
  absl::StatusOr<bool> AwaitTurn(std::span<const Slot> model, bool last);
  // Whether a step's wait has failed, and no round has run since.
  bool overdue() const { return state_.overdue(); }
  // Refuses settings that cannot be kept with that many steps.
  absl::Status Check(uint64_t steps) const { return pacer_->Check(DemandOf(steps)); }
  // Follows AwaitTurn. It takes the steps, even if it fails.
  absl::StatusOr<std::optional<RoundOutcome>> Turn(std::span<Slot> model, Steps steps, int threads,
                                                   bool last);
  // The rest of finishing, once the last steps are in flight.
  absl::Status Finish(std::span<Slot> model, int threads);

  const std::optional<RoundPlan>& plan() const { return plan_; }
  stored::v1::Pacing Save() const;
  void Load(const stored::v1::Pacing& state);

 private:
  absl::Status Await(std::span<const Slot> model);
  Demand DemandOf(uint64_t steps) const;
  TurnPlan Plan(std::span<const Slot> model, Steps steps, bool last);
  void Announce(const RoundPlan& plan);

  Participant& participant_;
  const Rule rule_;
  const bool repeatable_;
  const bool examples_optional_;
  const std::optional<Coding> coding_;  // If the user has chosen one.
  const std::unique_ptr<Pacer> pacer_;
  const std::function<void(std::string_view)> on_choice_;

  StepLimit limit_;
  bool yielded_ = false;      // Whether a step has given up waiting for the round in flight.
  stored::v1::Pacing state_;  // Without the pacer's part.
  std::optional<absl::Time> step_began_;  // When the caller last got control back.
  std::optional<RoundPlan> plan_;
  std::optional<RoundPlan> announced_;
  absl::Time announced_at_ = absl::InfinitePast();
};

}  // namespace gradwire::client
