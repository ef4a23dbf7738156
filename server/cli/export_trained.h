// Exporting the model that a run has trained.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cli/commands.h"

namespace gradwire::jobs {

// The exchanges of weights that fit the request, without those of an optimizer's own state. There
// is one at least.
absl::StatusOr<std::vector<std::string>> TrainedModels(const Request& request,
                                                       const v1::JobInfo& job);

// Writes it under the names that the unwrapped model loads, with what its other optimizers have
// trained.
absl::Status ExportTrained(const Request& request);

}  // namespace gradwire::jobs
