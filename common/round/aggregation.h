// Combining one tensor from several workers. Sums are taken in float64 in the order given, so the
// result depends on nothing else. An absent tensor counts as zero; if all are absent, so is the
// result.
#pragma once

#include <span>

#include "common/codec/compressed_tensor.h"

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

}  // namespace gradwire
