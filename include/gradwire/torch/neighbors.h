// Neighbour averaging for LibTorch programs. Group::SetTopology chooses the graph. Each function
// returns a new tensor on its argument's device.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ATen/core/Tensor.h"
#include "gradwire/neighbor_mixer.h"

namespace gradwire {

// See Group::NeighborAllReduce.
absl::StatusOr<at::Tensor> NeighborAllReduce(
    Group& group, const at::Tensor& tensor,
    const std::optional<topology::Mixing>& mixing = std::nullopt);

// See NeighborMixer.
absl::StatusOr<std::unique_ptr<NeighborMixer>> CreateNeighborMixer(
    Group& group, const at::Tensor& start, const Compressor& compressor,
    std::optional<double> rate = std::nullopt);
absl::StatusOr<at::Tensor> Mix(NeighborMixer& mixer, const at::Tensor& tensor);

struct Diffused {
  at::Tensor weights;
  std::vector<double> distances;  // From the options' optimum, after each step.
};

// See Group::Diffuse. `gradient` gives that of this rank's loss, in the shape of `start`.
absl::StatusOr<Diffused> Diffuse(Group& group,
                                 const std::function<at::Tensor(const at::Tensor&)>& gradient,
                                 const at::Tensor& start,
                                 const topology::DiffusionOptions& options = {});

}  // namespace gradwire
