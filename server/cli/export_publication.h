// Exporting the newest version of a published model.
#pragma once

#include "absl/status/status.h"
#include "server/cli/commands.h"

namespace gradwire::jobs {

// `trained` is the outcome of exporting a trained model. If the job has none that fits the request
// but has published one, this writes that, under the names that the unwrapped model loads.
absl::Status OrExportPublication(const absl::Status& trained, const Request& request);

}  // namespace gradwire::jobs
