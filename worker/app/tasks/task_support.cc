#include "worker/app/tasks/task_support.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "worker/client/session/group_access.h"

namespace gradwire::app {
namespace {

absl::StatusOr<topology::Graph> NamedGraph(const std::string& name, int size) {
  using topology::Graph;
  if (name == "exponential") return Graph::Exponential(size);
  if (name == "symmetric-exponential") return Graph::SymmetricExponential(size);
  if (name == "complete") return Graph::Complete(size);
  if (name == "grid") return Graph::Grid(size);
  if (name == "star") return Graph::Star(size);
  return Graph::Ring(size, name == "one-way-ring");
}

}  // namespace

absl::Status SetGraph(const TaskSettings& settings, Group& group) {
  const auto& [name, edges, undirected] = settings.graph;
  if (name.empty() && edges.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const topology::Graph graph,
                        edges.empty()
                            ? NamedGraph(name, group.world_size())
                            : topology::ReadEdgeList(edges, group.world_size(), undirected));
  return group.SetTopology(graph, /*weighted=*/true);
}

absl::Status SumOverRanks(Group& group, std::span<double> numbers) {
  while (!numbers.empty()) {
    const std::span part = numbers.first(std::min(numbers.size(), sinkhorn::kMaxShareValues));
    ABSL_ASSIGN_OR_RETURN(const sinkhorn::Share sum,
                          client::GroupAccess::routing(&group).Combine(
                              {{.experts = 1}, 0, {part.begin(), part.end()}}));
    std::ranges::copy(sum.values, part.begin());
    numbers = numbers.subspan(part.size());
  }
  return absl::OkStatus();
}

absl::Status AwaitAllRanks(Group& group) {
  std::array<double, 1> nothing = {};
  return SumOverRanks(group, nothing);
}

absl::StatusOr<double> RelativeWeight(Group& group, uint64_t examples) {
  std::vector<double> by_rank(group.world_size());
  by_rank.at(group.rank()) = static_cast<double>(examples);
  ABSL_RETURN_IF_ERROR(SumOverRanks(group, by_rank));
  return static_cast<double>(examples) / std::ranges::max(by_rank);
}

absl::Status AsDivergence(const absl::Status& status) {
  if (!absl::IsInvalidArgument(status)) return status;
  return Refused("training cannot go on: ", status.message(),
                 "; if it diverged, try a lower rate or step size");
}

}  // namespace gradwire::app
