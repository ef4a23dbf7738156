// This worker's membership of a job.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/group_options.h"
#include "gradwire/stats.h"
#include "gradwire/tensor.h"
#include "gradwire/topology.h"

namespace gradwire {

namespace client {
struct GroupAccess;
class Neighborhood;
class Session;
}  // namespace client

// What a worker can report about its training, for the status page and the metrics.
enum class Measure : uint8_t { kLoss = 1, kAccuracy = 2, kReward = 3 };

// Thread-safe, except that AllReduce, and routing, are each for one thread at a time. A group
// cannot be used in a forked child, where its calls fail at once.
class Group {
 public:
  // Joins the job, creating it if it is new. Waits for the server, but not for the other workers.
  static absl::StatusOr<std::unique_ptr<Group>> Connect(const GroupOptions& options);
  ~Group();

  int rank() const;
  int world_size() const;
  // Whether each round waits for every rank.
  bool awaits_all() const;
  // Whether its participation is below 1.
  bool samples_ranks() const;
  Stats stats() const;
  // An error once the group is closed or the server has dismissed it, and in a forked child.
  absl::Status status() const;

  // Replaces `values` with their lossless mean over the round's contributors. All ranks must make
  // the same calls in the same order. If one has a non-finite value or another shape, all get an
  // error that names it, and `values` stay as they were.
  absl::Status AllReduce(MutableTensorView values, std::span<const int64_t> shape);

  // Tells the other ranks to wait for this one for up to `seconds` from now, before their timeouts
  // start: for an evaluation, say. 0 ends that. It does not hold up a round that has its
  // min_workers.
  absl::Status SetBusy(double seconds);

  // Costs no round trip: the mean of the values since the last heartbeat goes with the next.
  void Report(Measure measure, double value);

  // Waits for all ranks, which must give the same graph and flag. Averages then use the graph's
  // weights if `weighted`, and otherwise equal ones. Until this is called, the graph is
  // Graph::Exponential. An error changes nothing.
  absl::Status SetTopology(const topology::Graph& graph, bool weighted = false);
  // This rank's in-neighbours with their weights, and its out-neighbours, both ascending.
  absl::StatusOr<topology::Mixing> UsualMixing() const;

  // Replaces `values` with their weighted sum over this rank and its sources, by `mixing` or else
  // the usual one. All ranks must make the same calls in the same order. After a timeout or an
  // interruption the exchange is unfinished, until the call is made again with the same values.
  absl::Status NeighborAllReduce(MutableTensorView values, std::span<const int64_t> shape,
                                 const std::optional<topology::Mixing>& mixing = std::nullopt);

  // topology::Diffuse over this group, always with the graph's weights. If no graph is set, exact
  // diffusion uses Graph::SymmetricExponential.
  absl::StatusOr<std::vector<double>> Diffuse(const topology::DiffusionOptions& options,
                                              const topology::GradientFunction& gradient,
                                              MutableTensorView weights);

  // Waits until its neighbours have its last values, and leaves the job; calls in progress on this
  // group and its exchanges fail. It says so if an optimizer has not finished, and never finishes
  // or waits for one. Destroying closes too.
  void Close();
  // The same for a program that has failed, which the server then expects to come back.
  void CloseAfterFailure();

 private:
  friend client::GroupAccess;
  struct Parts;

  explicit Group(std::shared_ptr<client::Session> session);

  std::shared_ptr<client::Session> session_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace gradwire
