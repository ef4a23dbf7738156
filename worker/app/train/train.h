// `gradwire-worker train`: one worker's part in training a model.
#pragma once

#include "absl/status/status.h"
#include "worker/app/train/settings.h"

namespace gradwire::app {

// Gives kInvalidArgument only for bad usage. Stops, with an error, when
// `settings.group.interrupted` says so.
absl::Status Train(const TrainSettings& settings);

}  // namespace gradwire::app
