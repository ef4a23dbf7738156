#include "gradwire/neighbor_mixer.h"

#include <utility>

#include "worker/client/neighbors/neighborhood.h"
#include "worker/client/session/group_access.h"

namespace gradwire {

absl::StatusOr<std::unique_ptr<NeighborMixer>> NeighborMixer::Create(Group& group, TensorView start,
                                                                     const Compressor& compressor,
                                                                     std::optional<double> rate) {
  ABSL_ASSIGN_OR_RETURN(
      topology::Mixing mixing,
      client::GroupAccess::neighborhood(group).UsualMixing(/*always_weighted=*/true));
  ABSL_ASSIGN_OR_RETURN(topology::Replicas replicas,
                        topology::Replicas::Create(start, compressor, rate, std::move(mixing)));
  return std::unique_ptr<NeighborMixer>(
      new NeighborMixer(group, std::make_unique<topology::Replicas>(std::move(replicas))));
}

NeighborMixer::NeighborMixer(Group& group, std::unique_ptr<topology::Replicas> replicas)
    : group_(group), replicas_(std::move(replicas)) {}

NeighborMixer::~NeighborMixer() = default;

absl::Status NeighborMixer::Mix(MutableTensorView values) {
  if (!broken_.ok()) {
    return Refused("this mixer is out of step with its neighbours, since: ", broken_.message());
  }
  ABSL_RETURN_IF_ERROR(CheckFits(replicas_->spec(), values));
  client::Neighborhood& neighborhood = client::GroupAccess::neighborhood(group_);
  const uint64_t before = neighborhood.swaps();
  absl::Status status = neighborhood.AverageCompressed(*replicas_, values);
  if (neighborhood.swaps() != before) broken_ = status;
  return status;
}

}  // namespace gradwire
