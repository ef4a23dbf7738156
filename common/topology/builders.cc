#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "gradwire/topology.h"

namespace gradwire::topology {
namespace {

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

}  // namespace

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

}  // namespace gradwire::topology
