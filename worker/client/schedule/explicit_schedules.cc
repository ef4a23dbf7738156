// The schedules of explicit settings: a round after every `local_steps` steps.
#include <utility>

#include "absl/status/status_macros.h"
#include "worker/client/exchange/explicit_rounds.h"
#include "worker/client/schedule/schedule.h"

namespace gradwire::client {
namespace {

// A step waits for its round.
class BlockingSchedule : public Schedule {
 public:
  using Schedule::Schedule;

  bool Due(uint64_t steps) const final {
    return std::cmp_greater_equal(steps, options_.local_steps);
  }
  bool HoldsBuffersAtFinish() const final { return steps_.count == 0; }

  absl::Status Sync(std::span<Slot> model) final {
    const auto state = steps_.count > 0 ? ModelState::kLocalSteps : ModelState::kUnknown;
    ABSL_ASSIGN_OR_RETURN(const auto synced, explicit_rounds::Sync(participant_, model, state));
    if (!synced.kept_local_steps) TakeSteps();
    return absl::OkStatus();
  }

  absl::StatusOr<bool> DiscardOutdatedStep(std::span<Slot> model) final {
    if (!participant_.unfinished()) return false;
    ABSL_RETURN_IF_ERROR(explicit_rounds::Sync(participant_, model).status());
    TakeSteps();
    return true;
  }

 protected:
  virtual Outcome Step(std::span<Slot> model, const StepOptions& options,
                       explicit_rounds::StepFacts facts) {
    return explicit_rounds::Step(participant_, model, options, facts);
  }

  Outcome Share(std::span<Slot> model, int threads, bool last) override {
    const Steps steps = TakeSteps();
    for (size_t i = 0; steps.count > 0 && i < model.size(); ++i) {
      model[i].present = steps.rates[i].has_value();
      model[i].rate = steps.rates[i].value_or(0);
    }
    const StepOptions options = {
        .examples = step_examples_ ? std::optional(steps.examples) : std::nullopt,
        .threads = threads,
        .coding = options_.coding.value_or(Coding::kGolomb),
        .weight = steps.examples};
    Outcome outcome = Step(model, options,
                           {last, step_examples_ ? options_.examples_optional : !has_stepped(),
                            steps.count, options_.data_size.value_or(0)});
    if (IsBadUpdate(outcome.status()))
      explicit_rounds::Skip(participant_, model, std::string(outcome.status().message()))
          .IgnoreError();
    return outcome;
  }

 private:
  bool IsShared(size_t tensor) const final { return steps_.rates[tensor].has_value(); }

  // Ranks may have taken different numbers of steps, so one that has finished goes on with idle
  // pushes until a round has had every rank's last.
  absl::StatusOr<bool> ShareLast(std::span<Slot> model, int threads) final {
    if (participant_.unfinished() || steps_.count == 0) ABSL_RETURN_IF_ERROR(Sync(model));
    uint64_t examples = steps_.examples;
    for (bool unsent = steps_.count > 0;;) {
      if (participant_.TakeDeclined() && !unsent) {
        NoteEdits();
        // Buffers are part of every push.
        for (size_t i = 0; i < model.size(); ++i) {
          if (participant_.spec().layout[i].role == Role::kBuffer) steps_.rates[i] = 0;
        }
        CountEditsAsStep();
        examples = steps_.examples;
        unsent = true;
      }
      if (unsent) {
        steps_.examples = examples;
        ABSL_RETURN_IF_ERROR(RunRound(model, threads, /*last=*/true).status());
        if (participant_.ahead()) ABSL_RETURN_IF_ERROR(Sync(model));
        // A push that misses its round returns to the residual, and is made again.
        unsent = participant_.finishing() == Finishing::kTraining;
      } else if (participant_.samples_ranks() ||
                 participant_.finishing() == Finishing::kAllShared) {
        // A round that samples its ranks cannot tell whether all have finished.
        return !participant_.samples_ranks();
      } else {
        ABSL_RETURN_IF_ERROR(explicit_rounds::Idle(participant_, model));
      }
    }
  }
};

// A round runs during the next round's steps. Each push about loaded values depends on the result
// before it, so those rounds block.
class OverlappedSchedule final : public BlockingSchedule {
 public:
  using BlockingSchedule::BlockingSchedule;

 private:
  Outcome Share(std::span<Slot> model, int threads, bool last) override {
    loading_ = !participant_.loaded().empty();
    if (loading_ && participant_.ahead())
      ABSL_RETURN_IF_ERROR(
          explicit_rounds::Sync(participant_, model, ModelState::kLocalSteps).status());
    return BlockingSchedule::Share(model, threads, last);
  }

  Outcome Step(std::span<Slot> model, const StepOptions& options,
               explicit_rounds::StepFacts facts) override {
    if (loading_) return BlockingSchedule::Step(model, options, facts);
    return explicit_rounds::StepAhead(participant_, model, options, facts);
  }

  bool loading_ = false;
};

}  // namespace

std::unique_ptr<Schedule> MakeExplicitSchedule(Participant& participant,
                                               const TrainingOptions& options) {
  if (options.overlap) return std::make_unique<OverlappedSchedule>(participant, options);
  return std::make_unique<BlockingSchedule>(participant, options);
}

}  // namespace gradwire::client
