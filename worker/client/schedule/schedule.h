// When a worker's steps become a round, and what it waits for. There are three: blocking and
// overlapped rounds under explicit settings, and Auto.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gradwire/stored/v1/stored.pb.h"
#include "gradwire/training.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {

using OnChoice = std::function<void(std::string_view)>;

// The calls are Replica's, which has their contracts. Not thread-safe.
class Schedule {
 public:
  using Outcome = absl::StatusOr<std::optional<RoundOutcome>>;

  // Those since the last round.
  struct Steps {
    uint64_t count = 0;
    uint64_t examples = 0;                     // Or steps, if they are not counted.
    std::vector<std::optional<double>> rates;  // Summed over the steps that had a gradient.
  };

  // The arguments outlive it.
  Schedule(Participant& participant, const TrainingOptions& options);
  virtual ~Schedule() = default;

  const Steps& steps() const { return steps_; }
  bool has_stepped() const { return has_stepped_; }
  // Whether a round is due after that many steps.
  virtual bool Due(uint64_t steps) const = 0;
  // Whether finishing is to take buffers that have been edited for a load.
  virtual bool HoldsBuffersAtFinish() const = 0;
  virtual std::optional<RoundPlan> plan() const { return std::nullopt; }

  virtual absl::Status Sync(std::span<Slot> model) = 0;
  // Call first in a step that has the model. It says whether the step is lost, because the last
  // round was cut short and the step so started from weights that are out of date.
  virtual absl::StatusOr<bool> DiscardOutdatedStep(std::span<Slot> /*model*/) { return false; }
  virtual void CountStep(std::span<const Slot> model, std::optional<uint64_t> examples);
  Outcome RunRound(std::span<Slot> model, int threads, bool last);
  // Call last in every step.
  virtual absl::Status EndStep() { return absl::OkStatus(); }
  // Says whether the rounds have shown that every rank has finished.
  absl::StatusOr<bool> Finish(std::span<Slot> model, int threads);

  virtual stored::v1::LocalSteps Save() const;
  virtual void Load(const stored::v1::LocalSteps& saved);

 protected:
  // It takes the steps, unless it leaves them for a later round.
  virtual Outcome Share(std::span<Slot> model, int threads, bool last) = 0;
  virtual absl::StatusOr<bool> ShareLast(std::span<Slot> model, int threads) = 0;
  // Whether the next round takes the tensor's change, even if no step has made that.
  virtual bool IsShared(size_t tensor) const = 0;

  // Adds the parameters that have changed without a gradient, and says if there are any.
  bool NoteEdits();
  // Makes a step of those.
  void CountEditsAsStep();
  Steps TakeSteps();

  Participant& participant_;
  const TrainingOptions& options_;
  Steps steps_;
  std::optional<uint64_t> step_examples_;  // The latest count that the user has given.

 private:
  bool has_stepped_ = false;
};

// The arguments outlive the result.
std::unique_ptr<Schedule> MakeExplicitSchedule(Participant& participant,
                                               const TrainingOptions& options);
std::unique_ptr<Schedule> MakeAutoSchedule(Participant& participant, const TrainingOptions& options,
                                           OnChoice on_choice);

}  // namespace gradwire::client
