// The built-in losses for decentralised runs.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwire::topology {

enum class RegressionLoss : uint8_t {
  kLinear,    // The mean of (x.w - y)^2 / 2.
  kLogistic,  // The mean of ln(1 + exp(-y x.w)), for y of -1 or 1.
};

// One rank's examples, of which there is at least one. The loss includes (ridge / 2) |w|^2.
struct Regression {
  RegressionLoss loss = RegressionLoss::kLinear;
  double ridge = 0;
  std::vector<double> features = {};  // An example a row.
  std::vector<double> targets = {};

  size_t dimensions() const { return features.size() / targets.size(); }
  double Loss(std::span<const double> weights) const;
  void Gradient(std::span<const double> weights, std::span<double> out) const;

  // The minimum of the mean of all ranks' losses, by Newton's method. `average` replaces numbers
  // with their mean over the ranks.
  absl::StatusOr<std::vector<double>> CentralOptimum(
      const std::function<absl::Status(std::span<double>)>& average) const;
};

// A problem in which each rank's examples follow weights of their own, so that the ranks disagree.
Regression SeededRegression(RegressionLoss loss, double ridge, size_t examples, size_t dimensions,
                            uint64_t seed, int rank);

}  // namespace gradwire::topology
