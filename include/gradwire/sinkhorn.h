// The settings and the outcome of Sinkhorn balancing; docs/routing.md explains them.
#pragma once

#include <cstdint>
#include <vector>

namespace gradwire {

struct BalanceOptions {
  double tolerance = 1e-4;
  int max_sweeps = 10'000;
  // An earlier call's scalings to start from, the same on all ranks; or empty.
  std::vector<double> start = {};
};

// Under PyTorch's inference mode, routing needs at least this many tokens for each expert to
// balance. A step of generation has fewer, and its tokens should not depend on each other.
inline constexpr int kLeastTokensAnExpertInInferenceMode = 8;

struct RouteOptions {
  int k = 1;
  double capacity_factor = 1;
  // Its `start` is passed over, so that the same logits always get the same experts.
  BalanceOptions balance = {};
  // Gives each token its k highest logits, with no balancing, no capacity and no other rank.
  bool inference = false;
  // A problem with fewer real tokens than this for each expert, over all ranks, is not balanced
  // either. With fewer than one, a plan would spread each token over experts that it does not want.
  int least_tokens_an_expert = 1;
};

struct Convergence {
  double error = 0;
  int sweeps = 0;
  bool converged = true;
};

// The same on all ranks.
struct Balanced {
  std::vector<Convergence> problems;
  // The log of the factor that divides each expert's column, problem by problem.
  std::vector<double> scalings;
  uint64_t tokens = 0;  // Of all ranks.
  // After routing: the heaviest expert's load against the mean, in the worst problem.
  double load_imbalance = 0;
  std::vector<uint64_t> real_tokens = {};  // For each problem, those that are not padding.
};

}  // namespace gradwire
