#include "gradwire/topology.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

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

}  // namespace gradwire::topology
