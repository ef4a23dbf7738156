// The diffusion methods in memory: all ranks' weights are one vector, which a matrix mixes.
#include "gradwire/topology.h"

#include <cmath>

#include "common/topology/regression.h"
#include "nlohmann/json.hpp"
#include "tests/support/checks.h"

namespace gradwire::topology {
namespace {

using Numbers = std::vector<double>;

std::span<double> NumbersIn(MutableTensorView view) {
  return {static_cast<double*>(view.data), view.size};
}

Numbers RunAllRanks(const Graph& graph, const std::vector<Regression>& ranks,
                    const DiffusionOptions& options) {
  const size_t width = ranks[0].dimensions();
  Numbers weights(ranks.size() * width);
  const auto gradient = [&](TensorView /*weights*/, MutableTensorView out) {
    for (size_t r = 0; r < ranks.size(); ++r) {
      ranks[r].Gradient({&weights[r * width], width}, NumbersIn(out).subspan(r * width, width));
    }
    return absl::OkStatus();
  };
  std::vector<Mixing> mixings;
  for (int rank = 0; rank < graph.size(); ++rank) mixings.push_back(graph.MixingOf(rank, true));
  const auto mix = [&](MutableTensorView view) {
    const std::span values = NumbersIn(view);
    const Numbers before(values.begin(), values.end());
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t rank = i % weights.size() / width;
      values[i] *= mixings[rank].self_weight;
      for (const auto& [from, weight] : mixings[rank].sources) {
        values[i] += weight * before[i + (from - rank) * width];
      }
    }
    return absl::OkStatus();
  };
  CHECK_OK(Diffuse(options, gradient, mix, MutableView(weights)));
  return weights;
}

// The worst entry's distance from the optimum, when each rank has data of its own.
double FinalError(const Graph& graph, RegressionLoss loss, DiffusionMethod method,
                  double step_size = 0.1) {
  std::vector<Regression> ranks;
  Regression joined = {loss, loss == RegressionLoss::kLogistic ? 0.1 : 0};
  for (int rank = 0; rank < graph.size(); ++rank) {
    const Regression& own = ranks.emplace_back(SeededRegression(loss, joined.ridge, 6, 2, 0, rank));
    joined.features.insert(joined.features.end(), own.features.begin(), own.features.end());
    joined.targets.insert(joined.targets.end(), own.targets.begin(), own.targets.end());
  }
  const Numbers optimum = joined.CentralOptimum([](auto) { return absl::OkStatus(); }).value();
  Numbers errors = RunAllRanks(graph, ranks, {method, step_size, 1000});
  for (size_t i = 0; i < errors.size(); ++i) errors[i] -= optimum[i % optimum.size()];
  return Peak(View(errors));
}

Numbers Flattened(const nlohmann::json& rows) {
  Numbers flat;
  for (const Numbers& row : rows.get<std::vector<Numbers>>()) {
    flat.insert(flat.end(), row.begin(), row.end());
  }
  return flat;
}

TEST(Diffusion, MatchesTheReferenceTrajectories) {
  for (const auto& given : nlohmann::json::parse(ReadData("diffusion.json"))) {
    const int size = given["size"];
    const Graph graph = (given["graph"] == "ring" ? Graph::Ring(size) : Graph::Grid(size)).value();
    const auto loss =
        given["loss"] == "linear_regression" ? RegressionLoss::kLinear : RegressionLoss::kLogistic;
    std::vector<Regression> ranks;
    for (int r = 0; r < size; ++r) {
      ranks.push_back({loss, given["rho"], Flattened(given["features"][r]), given["targets"][r]});
    }
    for (const auto& [name, method] : {std::pair("diffusion", DiffusionMethod::kDiffusion),
                                       {"exact_diffusion", DiffusionMethod::kExactDiffusion}}) {
      EXPECT_THAT(RunAllRanks(graph, ranks, {method, given["step_size"], given["steps"]}),
                  Pointwise(testing::DoubleNear(1e-10), Flattened(given[name])));
    }
  }
}

TEST(Diffusion, OnlyTheExactMethodReachesTheOptimumOnRingsAndGrids) {
  for (int size : {8, 16}) {
    const auto loss = size == 8 ? RegressionLoss::kLogistic : RegressionLoss::kLinear;
    for (const Graph& graph : {Graph::Ring(size).value(), Graph::Grid(size).value()}) {
      EXPECT_LT(FinalError(graph, loss, DiffusionMethod::kExactDiffusion), 1e-8);
      EXPECT_GT(FinalError(graph, loss, DiffusionMethod::kDiffusion), 1e-3);
    }
  }
}

TEST(Diffusion, GradientTrackingConvergesWhereExactDiffusionIsRefusedForGoodReason) {
  const Graph graph = Graph::Exponential(16).value();
  EXPECT_OK(CheckSuits({DiffusionMethod::kGradientTracking}, graph));
  EXPECT_LT(FinalError(graph, RegressionLoss::kLinear, DiffusionMethod::kGradientTracking), 1e-8);
  EXPECT_THAT(CheckSuits({}, graph), FailsWith("or gradient tracking on this one"));
  // The recursion has a root beyond 1 here while the step times the curvature is below 0.06.
  EXPECT_GT(FinalError(graph, RegressionLoss::kLinear, DiffusionMethod::kExactDiffusion, 0.01), 1);
}

}  // namespace
}  // namespace gradwire::topology
