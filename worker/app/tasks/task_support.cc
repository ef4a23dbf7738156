#include "worker/app/tasks/task_support.h"

#include <iostream>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "nlohmann/json.hpp"

namespace gradwire::app {
namespace {

uint64_t UpdateBytes(const Traffic& traffic) {
  return traffic.round_bytes + traffic.neighbor_bytes + traffic.relay_bytes;
}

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

absl::Status AsDivergence(const absl::Status& status) {
  if (!absl::IsInvalidArgument(status)) return status;
  return Refused("training cannot go on: ", status.message(),
                 "; if it diverged, try a lower rate or step size");
}

absl::Status TaskProgress::Update(uint64_t round, double loss) {
  const Stats stats = group_.stats();
  if (!settings_.quiet)
    progress_.Update(round, loss, UpdateBytes(stats.up) + UpdateBytes(stats.down));
  return settings_.group.interrupted() ? absl::CancelledError() : absl::OkStatus();
}

absl::Status FinishTask(const TaskSettings& settings, Group& group, const TaskResults& results) {
  group.Close();
  const Stats stats = group.stats();
  nlohmann::ordered_json json = {{"rank", group.rank()}};
  for (const auto& result : results) {
    std::visit([&](const auto& value) { json[result.first] = value; }, result.second);
    if (const auto* number = std::get_if<double>(&result.second); number && !settings.quiet) {
      std::cout << result.first << " " << *number << "\n";
    }
  }
  json["bytes_up"] = UpdateBytes(stats.up);
  json["bytes_down"] = UpdateBytes(stats.down);
  json["dense_bytes"] = stats.up.bits.dense_bits / 8 + stats.neighbor_dense_bytes;
  json["replay_bytes"] = stats.up.replay_bytes + stats.down.replay_bytes;
  json["routing_bytes"] = stats.up.routing_bytes + stats.down.routing_bytes;
  if (settings.summary.empty()) return absl::OkStatus();
  return WriteFileAtomically(settings.summary, json.dump(2) + "\n");
}

}  // namespace gradwire::app
