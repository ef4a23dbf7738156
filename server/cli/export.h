// Downloading a job's published weights, without holding a rank.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/round/weights.h"
#include "common/rpc/endpoint.h"

namespace gradwire {

struct ExportedWeights {
  Layout layout;
  uint64_t version;
  Weights weights;
};

// `timeout` is the longest wait without progress. Without a `round`, it takes the newest.
absl::StatusOr<ExportedWeights> ExportWeights(const Endpoint& endpoint, absl::Duration timeout,
                                              const std::string& job, const std::string& exchange,
                                              std::optional<uint64_t> round);

}  // namespace gradwire
