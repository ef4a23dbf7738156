// Downloading what a run has published, without holding a rank.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/round/weights.h"
#include "gradwire/compression.h"
#include "gradwire/v1/runs.pb.h"
#include "server/cli/commands.h"

namespace gradwire::jobs {

struct DownloadedWeights {
  ExchangeSpec spec;
  uint64_t version;
  uint64_t rounds_without_buffers;
  Weights weights;
};

// Those of the request's round, or the newest. `run` is as in Open.
absl::StatusOr<DownloadedWeights> DownloadWeights(const Request& request,
                                                  const std::string& exchange, uint32_t run);
absl::StatusOr<v1::Extras> DownloadExtras(const Request& request, const std::string& exchange,
                                          uint32_t run);

}  // namespace gradwire::jobs
