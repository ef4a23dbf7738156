// Neighbour averaging that sends compressed differences; see docs/decentralised.md.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "gradwire/compression.h"
#include "gradwire/group.h"

namespace gradwire {

namespace topology {
class Replicas;
}

// Mixes one tensor again and again, over the topology that the group had when it was created. It
// keeps a copy of the tensor for this rank and one for each in-neighbour. Not thread-safe.
class NeighborMixer {
 public:
  // `start` must be the same on all ranks: their first values, or zeros. Each Mix moves by `rate`,
  // in (0, 1], of the way to the neighbours' average under the graph's own weights. By default it
  // is the share of the entries that are sent, up to 0.3, at which the ranks converge.
  // `group` must outlive the result.
  static absl::StatusOr<std::unique_ptr<NeighborMixer>> Create(
      Group& group, TensorView start, const Compressor& compressor,
      std::optional<double> rate = std::nullopt);
  ~NeighborMixer();

  // As Group::NeighborAllReduce. After any error but a timeout or an interruption, the copies
  // differ between ranks, and all must create a new mixer.
  absl::Status Mix(MutableTensorView values);

 private:
  NeighborMixer(Group& group, std::unique_ptr<topology::Replicas> replicas);

  Group& group_;
  std::unique_ptr<topology::Replicas> replicas_;
  absl::Status broken_;
};

}  // namespace gradwire
