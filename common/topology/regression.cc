#include "common/topology/regression.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "common/tensor/cholesky.h"
#include "gradwire/tensor.h"

namespace gradwire::topology {
namespace {

// One example's loss, and its first two derivatives in the prediction.
struct ExampleLoss {
  double value;
  double slope;
  double curvature;
};

ExampleLoss LossAt(RegressionLoss loss, double prediction, double target) {
  if (loss == RegressionLoss::kLinear) {
    return {(prediction - target) * (prediction - target) / 2, prediction - target, 1};
  }
  const double margin = target * prediction;
  const double wrong = 1 / (1 + std::exp(margin));
  return {std::max(0.0, -margin) + std::log1p(std::exp(-std::fabs(margin))), -target * wrong,
          wrong * (1 - wrong)};
}

// Calls `visit(x, loss)` for each example, with the loss divided by their number.
template <typename Visit>
void ForEachExample(const Regression& problem, std::span<const double> weights, Visit visit) {
  const auto count = static_cast<double>(problem.targets.size());
  for (size_t i = 0; i < problem.targets.size(); ++i) {
    const std::span x(&problem.features[i * weights.size()], weights.size());
    const auto [value, slope, curvature] =
        LossAt(problem.loss, std::inner_product(x.begin(), x.end(), weights.begin(), 0.0),
               problem.targets[i]);
    visit(x, ExampleLoss{value / count, slope / count, curvature / count});
  }
}

double StandardNormal(SeededRandom& random) {
  const double radius = std::sqrt(-2 * std::log1p(-random.Uniform()));
  return radius * std::cos(2 * std::numbers::pi * random.Uniform());
}

}  // namespace

double Regression::Loss(std::span<const double> weights) const {
  double total =
      ridge / 2 * std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0);
  ForEachExample(*this, weights, [&](auto /*x*/, ExampleLoss example) { total += example.value; });
  return total;
}

void Regression::Gradient(std::span<const double> weights, std::span<double> out) const {
  for (size_t j = 0; j < out.size(); ++j) out[j] = ridge * weights[j];
  ForEachExample(*this, weights, [&](auto x, ExampleLoss example) {
    for (size_t j = 0; j < out.size(); ++j) out[j] += example.slope * x[j];
  });
}

absl::StatusOr<std::vector<double>> Regression::CentralOptimum(
    const std::function<absl::Status(std::span<double>)>& average) const {
  const size_t size = dimensions();
  std::vector<double> weights(size);
  for (int iteration = 0; iteration < 100; ++iteration) {
    std::vector<double> both(size * size + size);
    const std::span hessian(both.data(), size * size);
    const std::span step(&both[size * size], size);
    Gradient(weights, step);
    for (size_t j = 0; j < size; ++j) hessian[j * size + j] = ridge;
    ForEachExample(*this, weights, [&](auto x, ExampleLoss example) {
      for (size_t j = 0; j < size; ++j) {
        for (size_t k = 0; k <= j; ++k) hessian[j * size + k] += example.curvature * x[j] * x[k];
      }
    });
    ABSL_RETURN_IF_ERROR(average(both));
    if (!FactorCholesky(hessian, size)) break;
    SolveCholesky(hessian, step);
    for (size_t j = 0; j < size; ++j) weights[j] -= step[j];
    // Each step squares the error, so the next would be lost in rounding.
    if (Peak(View(step)) <= 1e-9 * std::max(1.0, Peak(View(weights)))) return weights;
  }
  return Refused("the problem has no single optimum: its features are dependent, or its classes ",
                 "can be separated; give it a ridge above 0");
}

Regression SeededRegression(RegressionLoss loss, double ridge, size_t examples, size_t dimensions,
                            uint64_t seed, int rank) {
  SeededRandom shared(seed);
  SeededRandom own(seed, static_cast<uint64_t>(rank) + 1);
  std::vector<double> truth(dimensions);
  for (double& weight : truth) weight = StandardNormal(shared) + StandardNormal(own);
  Regression problem = {loss, ridge};
  for (size_t i = 0; i < examples; ++i) {
    double value = StandardNormal(own) / 10;
    for (double weight : truth)
      value += weight * problem.features.emplace_back(StandardNormal(own));
    problem.targets.push_back(loss == RegressionLoss::kLinear ? value : std::copysign(1.0, value));
  }
  return problem;
}

}  // namespace gradwire::topology
