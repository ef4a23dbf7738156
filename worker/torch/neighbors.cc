#include "gradwire/torch/neighbors.h"

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "worker/torch/staging.h"

namespace gradwire {

absl::StatusOr<at::Tensor> NeighborAllReduce(Group& group, const at::Tensor& tensor,
                                             const std::optional<topology::Mixing>& mixing) {
  return ChangeCopy(tensor, [&](MutableTensorView values) {
    return group.NeighborAllReduce(values, tensor.sizes(), mixing);
  });
}

absl::StatusOr<std::unique_ptr<NeighborMixer>> CreateNeighborMixer(Group& group,
                                                                   const at::Tensor& start,
                                                                   const Compressor& compressor,
                                                                   std::optional<double> rate) {
  if (!IsDenseFloats(start)) return Invalid("start must be a dense floating-point tensor");
  return NeighborMixer::Create(group, Staged(start).view(), compressor, rate);
}

absl::StatusOr<at::Tensor> Mix(NeighborMixer& mixer, const at::Tensor& tensor) {
  return ChangeCopy(tensor, [&](MutableTensorView values) { return mixer.Mix(values); });
}

absl::StatusOr<Diffused> Diffuse(Group& group,
                                 const std::function<at::Tensor(const at::Tensor&)>& gradient,
                                 const at::Tensor& start,
                                 const topology::DiffusionOptions& options) {
  if (!IsDenseFloats(start)) return Invalid("start must be a dense floating-point tensor");
  const at::ScalarType held = start.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const Staged weights(start.detach().to(held).clone());
  const auto copy = [&] { return weights.host().to(start.options(), false, /*copy=*/true); };
  const auto evaluate = [&](TensorView /*weights*/, MutableTensorView out) {
    const at::Tensor given = gradient(copy());
    if (!IsDenseFloats(given) || given.sizes() != start.sizes()) {
      return Invalid("the gradient must be a dense floating-point tensor in the shape of start");
    }
    Convert(Staged(given).view(), out);
    return absl::OkStatus();
  };
  ABSL_ASSIGN_OR_RETURN(std::vector<double> distances,
                        group.Diffuse(options, evaluate, weights.view()));
  return Diffused{copy(), std::move(distances)};
}

}  // namespace gradwire
