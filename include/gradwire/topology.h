// Who averages with whom and with what weights, and how to minimise the sum of the ranks' losses
// with no more than those averages. docs/decentralised.md describes the graphs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>
#include "absl/status/statusor.h"
#include "gradwire/tensor.h"

namespace gradwire::topology {

inline constexpr int kMaxRanks = 1024;

struct Edge {
  int sender = 0;
  int receiver = 0;
  std::optional<double> weight = std::nullopt;
};

// One rank's part in one average: self_weight * own + the sum of each source's weight * its value.
struct Mixing {
  struct Source {
    int rank;
    double weight;
  };

  double self_weight = 1;
  std::vector<Source> sources = {};
  std::vector<int> destinations = {};
};

// A strongly connected directed graph, in which the weights that each rank gives add up to 1.
class Graph {
 public:
  // `weights` has a row for each sender and a column for each receiver.
  static absl::StatusOr<Graph> FromWeights(int size, std::vector<double> weights);
  // Either all edges have weights, and a rank without an edge to itself keeps what is left of 1; or
  // none has. Then a graph whose edges all go both ways gets the weights of Grid, and in any other
  // each rank weighs itself and its senders equally.
  static absl::StatusOr<Graph> FromEdges(int size, std::span<const Edge> edges);

  static absl::StatusOr<Graph> Exponential(int size, int base = 2);
  static absl::StatusOr<Graph> SymmetricExponential(int size, int base = 4);
  static absl::StatusOr<Graph> Ring(int size, bool one_way = false);
  static absl::StatusOr<Graph> Complete(int size);
  // Without `rows`, the largest divisor of `size` up to its square root.
  static absl::StatusOr<Graph> Grid(int size, std::optional<int> rows = std::nullopt);
  static absl::StatusOr<Graph> Star(int size, int hub = 0);

  int size() const { return size_; }
  const std::vector<double>& weights() const { return weights_; }
  double weight(int sender, int receiver) const {
    return weights_[static_cast<size_t>(sender) * size_ + receiver];
  }

  // Ascending, and without `rank` itself. These and the next two require a rank of the graph.
  std::vector<int> InNeighbors(int rank) const;
  std::vector<int> OutNeighbors(int rank) const;

  // With the graph's weights, or else with equal ones.
  Mixing MixingOf(int rank, bool weighted) const;
  // Each rank sends to one out-neighbour, the next at each step, and weighs what it gets equally.
  Mixing OnePeer(int rank, size_t step) const;

  bool symmetric() const;
  bool doubly_stochastic() const;
  // 1 minus the second largest magnitude of an eigenvalue. Takes time cubic in the size.
  double SpectralGap() const;
  // Requires a symmetric graph.
  bool EigenvaluesExceed(double bound) const;

  bool operator==(const Graph&) const = default;

 private:
  Graph(int size, std::vector<double> weights) : size_(size), weights_(std::move(weights)) {}

  int size_;
  std::vector<double> weights_;
};

// Reads lines of "sender receiver" or "sender receiver weight". An error names the line. Without
// `size`, the highest rank in the text gives it. `undirected` adds each edge's reverse.
absl::StatusOr<Graph> ParseEdgeList(std::string_view text, std::optional<int> size,
                                    bool undirected);
absl::StatusOr<Graph> ReadEdgeList(const std::string& path, std::optional<int> size,
                                   bool undirected);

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
