// Combining the workers' tensors. Sums are taken in float64 in the order given, so the
// result depends on nothing else. An absent tensor counts as zero; if all are absent, so is the
// result.
#pragma once

#include <span>
#include <vector>

#include "common/codec/compressed_tensor.h"
#include "gradwire/compression.h"

namespace gradwire {

struct Contribution {
  const CompressedTensor* tensor;
  double weight = 1;
  double scale = 1;  // The tensor counts as if it had been multiplied by this.
};

// The weighted mean, held as `dtype` (float32 or float64). Requires weights with a positive sum.
// The mean of sparse tensors is sparse, and takes time in proportion to their entries.
CompressedTensor WeightedMean(std::span<const Contribution> parts, DType dtype);

// The weighted mean of replacements, in which any other part stands for the old values; or of
// integers the first replacement.
CompressedTensor MeanReplacement(std::span<const Contribution> all, const TensorSpec& spec);

// rate * sign(sum of signs), a tie giving 0. The rate is the mean of the voters' magnitudes.
CompressedTensor MajorityVote(std::span<const Contribution> parts);
// That rate. A magnitude of 0 is no voter's.
float VoteRate(std::span<const double> magnitudes);

struct PushedTensors {
  std::span<const CompressedTensor> tensors;
  uint64_t examples = 1;
  // What the guard scales its changes by. Below 1, the second leaves out its replacements.
  double parameter_scale = 1;
  double buffer_scale = 1;
};

// Aggregates the pushes, tensor by tensor. If no push has an example, all weigh the same. Buffers,
// and the `loaded` parameters (ascending), take the mean of the replacements that were sent.
std::vector<CompressedTensor> Aggregate(std::span<const PushedTensors> pushes, const Layout& layout,
                                        Aggregation aggregation,
                                        std::span<const uint32_t> loaded = {});

}  // namespace gradwire
