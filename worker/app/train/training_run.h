// The steps, checkpoints and results of `gradwire-worker train`, once it has its place in a run.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "worker/app/run/entry.h"
#include "worker/app/train/checkpoint.h"
#include "worker/app/train/learner.h"

namespace gradwire::app {

// `learner` is prepared, and `saved` is the checkpoint to go on from. Success closes the group.
absl::Status RunTraining(const TrainSettings& settings, Entry entry, Learner& learner, Group& group,
                         std::optional<Checkpoint> saved);

}  // namespace gradwire::app
