// Everything about an exchange that all its workers must agree on.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "common/compression/options.h"
#include "common/tensor/layout.h"

namespace gradwire {

// The numbers of these enums are stored and sent, and never change.
enum class ExchangeKind : uint8_t {
  kWeights = 0,  // The server holds the weights, and updates are changes to them.
  kReduce = 1,   // The server only aggregates.
};

enum class Aggregation : uint8_t {
  kMean = 0,
  kWeightedMean = 1,  // By each worker's number of examples.
  kVote = 2,          // rate * sign(sum of signs).
};

struct Recipe {
  Compressor uplink = {};
  Compressor downlink = {};
  Aggregation aggregation = Aggregation::kMean;
  // Nesterov momentum on the server: m = outer_momentum * m + a for the aggregate a, and the step
  // is outer_rate * (a + outer_momentum * m).
  double outer_rate = 1;
  double outer_momentum = 0;

  bool has_outer_step() const { return outer_rate != 1 || outer_momentum != 0; }
};

// The usual recipe for an uplink. stc goes both ways; signsgd votes and gets signs back; none and
// dgc get the exact mean, which is sparse when the pushes are.
Recipe RecipeFor(const Compressor& uplink);

absl::Status Validate(const Recipe& recipe);

struct ExchangeSpec {
  ExchangeKind kind = ExchangeKind::kWeights;
  // A lossless reduce exchange may leave this empty, and give a layout with each round.
  Layout layout = {};
  Recipe recipe = {};

  // Whether nothing is carried from one round to the next, so that any finite value is safe.
  bool stateless() const;
};

absl::Status Validate(const ExchangeSpec& spec);

// Names the first field in which `actual` differs from `expected`.
absl::Status CheckSameSpec(const ExchangeSpec& expected, const ExchangeSpec& actual);

}  // namespace gradwire
