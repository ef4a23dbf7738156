// Minimising the sum of the ranks' losses with no more than neighbour averages.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/view.h"
#include "common/topology/graph.h"

namespace gradwire::topology {

enum class DiffusionMethod : uint8_t {
  kDiffusion,         // A constant step leaves a bias.
  kExactDiffusion,    // No bias. Needs symmetric weights.
  kGradientTracking,  // No bias, at twice the bytes. Needs doubly stochastic weights.
};

struct DiffusionOptions {
  DiffusionMethod method = DiffusionMethod::kExactDiffusion;
  double step_size = 0.1;
  int64_t steps = 2000;
  // Exact diffusion mixes with (I + W) / 2. False mixes with W, whose eigenvalues must exceed -1/3.
  bool lazy = true;
  // If not empty, the run records its distance from this point after each step.
  std::vector<double> optimum = {};
};

// Refuses a graph on which the method may diverge, and says what to use instead.
absl::Status CheckSuits(const DiffusionOptions& options, const Graph& graph);

// The views are of the same type as the weights.
using GradientFunction = std::function<absl::Status(TensorView weights, MutableTensorView out)>;
// Replaces the values with their average over this rank's neighbourhood.
using MixFunction = std::function<absl::Status(MutableTensorView values)>;

// Takes the steps from `weights`, which are float32 or float64, and leaves the result there.
// Returns the distances from the optimum.
absl::StatusOr<std::vector<double>> Diffuse(const DiffusionOptions& options,
                                            const GradientFunction& gradient,
                                            const MixFunction& mix, MutableTensorView weights);

}  // namespace gradwire::topology
