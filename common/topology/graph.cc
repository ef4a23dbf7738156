#include "gradwire/topology.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/tensor/cholesky.h"
#include "gradwire/tensor.h"

namespace gradwire::topology {
namespace {

// Weights written as float32, or with seven digits, are off by up to this.
constexpr double kWeightTolerance = 1e-6;
constexpr double kRoundingTolerance = 1e-12;

// The lowest rank that rank 0 cannot reach along `linked`.
template <typename Linked>
std::optional<int> Unreached(int size, Linked linked) {
  std::vector<bool> reached(size);
  std::vector<int> frontier = {0};
  reached[0] = true;
  while (!frontier.empty()) {
    const int from = frontier.back();
    frontier.pop_back();
    for (int to = 0; to < size; ++to) {
      if (reached[to] || !linked(from, to)) continue;
      reached[to] = true;
      frontier.push_back(to);
    }
  }
  const auto missed = std::ranges::find(reached, false) - reached.begin();
  return missed < size ? std::optional(static_cast<int>(missed)) : std::nullopt;
}

absl::Status CheckStronglyConnected(const Graph& graph) {
  const auto refuse = [](int from, int to) {
    return Invalid("the graph is not strongly connected: nothing from rank ", from,
                   " ever reaches rank ", to);
  };
  const auto forwards = [&](int a, int b) { return graph.weight(a, b) > 0; };
  const auto backwards = [&](int a, int b) { return graph.weight(b, a) > 0; };
  if (const auto rank = Unreached(graph.size(), forwards)) return refuse(0, *rank);
  if (const auto rank = Unreached(graph.size(), backwards)) return refuse(*rank, 0);
  return absl::OkStatus();
}

absl::Status CheckGraphSize(int size) {
  if (size >= 1 && size <= kMaxRanks) return absl::OkStatus();
  return Invalid("a graph has 1 to ", kMaxRanks, " ranks, not ", size);
}

// Rank i sends to i + offset for 0 and each distinct offset, all with the same weight.
absl::StatusOr<Graph> Circulant(int size, const std::vector<int>& offsets) {
  ABSL_RETURN_IF_ERROR(CheckGraphSize(size));
  std::set<int> distinct = {0};
  for (int offset : offsets) distinct.insert((offset % size + size) % size);
  std::vector<double> weights(static_cast<size_t>(size) * size);
  for (int sender = 0; sender < size; ++sender) {
    for (int offset : distinct) {
      weights[sender * size + (sender + offset) % size] = 1 / static_cast<double>(distinct.size());
    }
  }
  return Graph::FromWeights(size, std::move(weights));
}

absl::StatusOr<std::vector<int>> PowersUpTo(int base, int most) {
  if (base < 2) return Invalid("the base must be at least 2, not ", base);
  std::vector<int> powers;
  for (int64_t power = 1; power <= most; power *= base) powers.push_back(static_cast<int>(power));
  return powers;
}

// Replaces each 1 off the diagonal with a weight, and leaves the diagonal to the caller.
void WeighLinks(int size, std::vector<double>& weights) {
  std::vector<int> senders(size);
  bool both_ways = true;
  for (int i = 0; i < size * size; ++i) {
    const auto [from, to] = std::div(i, size);
    senders[to] += from != to && weights[i] > 0 ? 1 : 0;
    both_ways &= weights[i] == weights[to * size + from];
  }
  for (int i = 0; i < size * size; ++i) {
    const auto [from, to] = std::div(i, size);
    weights[i] /= 1 + (both_ways ? std::max(senders[from], senders[to]) : senders[to]);
  }
}

void AddBothWays(int a, int b, std::vector<Edge>& edges) {
  edges.push_back({a, b});
  edges.push_back({b, a});
}

std::vector<double> Squared(const std::vector<double>& matrix, size_t size) {
  std::vector<double> square(matrix.size());
  for (size_t i = 0; i < size; ++i) {
    for (size_t k = 0; k < size; ++k) {
      const double factor = matrix[i * size + k];
      // Smaller ones change nothing, and would soon be subnormal, which is slow.
      if (std::fabs(factor) < 1e-100) continue;
      for (size_t j = 0; j < size; ++j) square[i * size + j] += factor * matrix[k * size + j];
    }
  }
  return square;
}

}  // namespace

absl::StatusOr<Graph> Graph::FromWeights(int size, std::vector<double> weights) {
  if (size < 1 || size > kMaxRanks) {
    return Invalid("a graph has 1 to ", kMaxRanks, " ranks, not ", size);
  }
  if (std::ssize(weights) != size * size) {
    return Invalid("a graph of ", size, " ranks has ", size * size, " weights, not ",
                   weights.size());
  }
  for (int receiver = 0; receiver < size; ++receiver) {
    double sum = 0;
    for (int sender = 0; sender < size; ++sender) {
      const double weight = weights[sender * size + receiver];
      if (!(weight >= 0)) {
        return Invalid("the weight from rank ", sender, " to rank ", receiver,
                       " must not be negative, and is ", weight);
      }
      sum += weight;
    }
    if (!(std::fabs(sum - 1) <= kWeightTolerance)) {
      return Invalid("the weights are not stochastic: those that rank ", receiver,
                     " gives (its column) add up to ", sum, ", not 1");
    }
    // Even so small an error would make repeated averages drift. The diagonal keeps any symmetry.
    if (std::fabs(sum - 1) <= kRoundingTolerance) continue;
    if (double& own = weights[receiver * size + receiver]; own > kWeightTolerance) {
      own += 1 - sum;
    } else {
      for (int sender = 0; sender < size; ++sender) weights[sender * size + receiver] /= sum;
    }
  }
  Graph graph(size, std::move(weights));
  ABSL_RETURN_IF_ERROR(CheckStronglyConnected(graph));
  return graph;
}

std::vector<int> Graph::InNeighbors(int rank) const {
  std::vector<int> ranks;
  for (int other = 0; other < size_; ++other) {
    if (other != rank && weight(other, rank) > 0) ranks.push_back(other);
  }
  return ranks;
}

std::vector<int> Graph::OutNeighbors(int rank) const {
  std::vector<int> ranks;
  for (int other = 0; other < size_; ++other) {
    if (other != rank && weight(rank, other) > 0) ranks.push_back(other);
  }
  return ranks;
}

Mixing Graph::MixingOf(int rank, bool weighted) const {
  const std::vector<int> senders = InNeighbors(rank);
  const double equal = 1 / static_cast<double>(senders.size() + 1);
  Mixing mixing = {weighted ? weight(rank, rank) : equal, {}, OutNeighbors(rank)};
  for (int sender : senders) {
    mixing.sources.push_back({sender, weighted ? weight(sender, rank) : equal});
  }
  return mixing;
}

Mixing Graph::OnePeer(int rank, size_t step) const {
  const auto peer_of = [&](int sender) {
    std::vector<int> receivers = OutNeighbors(sender);
    std::ranges::rotate(receivers, std::ranges::upper_bound(receivers, sender));
    return receivers[step % receivers.size()];
  };
  Mixing mixing;
  if (size_ > 1) mixing.destinations = {peer_of(rank)};
  for (int sender : InNeighbors(rank)) {
    if (peer_of(sender) == rank) mixing.sources.push_back({sender, 0});
  }
  mixing.self_weight = 1 / static_cast<double>(mixing.sources.size() + 1);
  for (Mixing::Source& source : mixing.sources) source.weight = mixing.self_weight;
  return mixing;
}

bool Graph::symmetric() const {
  for (int a = 0; a < size_; ++a) {
    for (int b = 0; b < a; ++b) {
      if (std::fabs(weight(a, b) - weight(b, a)) > kRoundingTolerance) return false;
    }
  }
  return true;
}

bool Graph::doubly_stochastic() const {
  for (int sender = 0; sender < size_; ++sender) {
    double sum = 0;
    for (int receiver = 0; receiver < size_; ++receiver) sum += weight(sender, receiver);
    if (std::fabs(sum - 1) > kWeightTolerance) return false;
  }
  return true;
}

absl::StatusOr<Graph> Graph::FromEdges(int size, std::span<const Edge> edges) {
  ABSL_RETURN_IF_ERROR(CheckGraphSize(size));
  const bool weighted = !edges.empty() && edges[0].weight;
  std::vector<double> weights(static_cast<size_t>(size) * size);
  std::vector<bool> given(weights.size());
  for (const auto& [sender, receiver, weight] : edges) {
    const auto refuse = [&](const auto&... why) {
      return Invalid("the edge from rank ", sender, " to rank ", receiver, why...);
    };
    if (std::min(sender, receiver) < 0 || std::max(sender, receiver) >= size) {
      return refuse(" is outside a graph of ", size, " ranks");
    }
    if (weight.has_value() != weighted) return refuse(": give all edges a weight, or none");
    const int place = sender * size + receiver;
    if (given[place] && weights[place] != weight.value_or(1)) return refuse(" has two weights");
    weights[place] = weight.value_or(1);
    given[place] = true;
  }
  if (!weighted) WeighLinks(size, weights);
  for (int rank = 0; rank < size; ++rank) {
    if (weighted && given[rank * size + rank]) continue;
    double others = 0;
    for (int from = 0; from < size; ++from)
      others += from != rank ? weights[from * size + rank] : 0;
    weights[rank * size + rank] = std::max(0.0, 1 - others);
  }
  return FromWeights(size, std::move(weights));
}

absl::StatusOr<Graph> Graph::Exponential(int size, int base) {
  ABSL_RETURN_IF_ERROR(CheckGraphSize(size));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int> offsets, PowersUpTo(base, size - 1));
  return Circulant(size, offsets);
}

absl::StatusOr<Graph> Graph::SymmetricExponential(int size, int base) {
  ABSL_ASSIGN_OR_RETURN(std::vector<int> offsets, PowersUpTo(base, size / 2));
  for (size_t i = offsets.size(); i > 0; --i) offsets.push_back(-offsets[i - 1]);
  return Circulant(size, offsets);
}

absl::StatusOr<Graph> Graph::Ring(int size, bool one_way) {
  return Circulant(size, {1, one_way ? 1 : -1});
}

absl::StatusOr<Graph> Graph::Complete(int size) {
  ABSL_RETURN_IF_ERROR(CheckGraphSize(size));
  return FromWeights(size, std::vector(static_cast<size_t>(size) * size, 1.0 / size));
}

absl::StatusOr<Graph> Graph::Grid(int size, std::optional<int> rows) {
  ABSL_RETURN_IF_ERROR(CheckGraphSize(size));
  if (rows && (*rows < 1 || size % *rows != 0)) {
    return Invalid("a grid of ", size, " ranks cannot have ", *rows, " rows");
  }
  int squarest = 1;
  for (int count = 1; count * count <= size; ++count) {
    if (size % count == 0) squarest = count;
  }
  const int columns = size / rows.value_or(squarest);
  std::vector<Edge> edges;
  for (int rank = 0; rank < size; ++rank) {
    if ((rank + 1) % columns != 0) AddBothWays(rank, rank + 1, edges);
    if (rank + columns < size) AddBothWays(rank, rank + columns, edges);
  }
  return FromEdges(size, edges);
}

absl::StatusOr<Graph> Graph::Star(int size, int hub) {
  ABSL_RETURN_IF_ERROR(CheckGraphSize(size));
  if (hub < 0 || hub >= size) return Invalid("the hub must be a rank below ", size, ", not ", hub);
  std::vector<Edge> edges;
  for (int rank = 0; rank < size; ++rank) AddBothWays(hub, rank, edges);
  return FromEdges(size, edges);
}

// Subtracting 1/size from every weight turns the eigenvalue 1 into 0 and keeps the others. The
// largest magnitude left is the limit of |A^n|^(1/n), for real and complex eigenvalues alike, and
// repeated squaring reaches n = 2^44.
double Graph::SpectralGap() const {
  std::vector<double> power = weights_;
  for (double& weight : power) weight -= 1.0 / size_;
  double log_radius = 0;
  for (int doublings = 0; doublings <= 44; ++doublings) {
    const double norm = Peak(View(power));
    if (norm < 1e-15) return 1;
    log_radius += std::ldexp(std::log(norm), -doublings);
    for (double& entry : power) entry /= norm;
    power = Squared(power, static_cast<size_t>(size_));
  }
  return std::max(0.0, -std::expm1(log_radius));
}

bool Graph::EigenvaluesExceed(double bound) const {
  // The margin keeps an eigenvalue that equals the bound, as on even rings, on the safe side.
  std::vector<double> shifted = weights_;
  for (int i = 0; i < size_; ++i) shifted[i * size_ + i] -= bound + 1e-9;
  return FactorCholesky(shifted, static_cast<size_t>(size_));
}

}  // namespace gradwire::topology
