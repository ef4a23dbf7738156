// `gradwire-worker train`: one worker's part in training a model.
#pragma once

#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "worker/app/train/settings.h"

namespace gradwire::app {

// The settings for a run that has the recipe `stored`, or for a new one.
using SettingsFor =
    std::function<absl::StatusOr<TrainSettings>(const std::optional<Recipe>& stored)>;

// Gives kInvalidArgument only for bad usage. Stops, with an error, when the settings'
// `group.interrupted` says so.
absl::Status Train(const SettingsFor& settings_for);

}  // namespace gradwire::app
