#include "gradwire/torch/routing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <stdexcept>
#include <utility>

#include "ATen/ExpandUtils.h"
#include "absl/status/status_macros.h"
#include "c10/core/InferenceMode.h"
#include "common/base/errors.h"
#include "common/sinkhorn/gradients.h"
#include "common/sinkhorn/route.h"
#include "torch/autograd.h"
#include "torch/types.h"
#include "worker/client/session/group_access.h"
#include "worker/torch/staging.h"

namespace gradwire {
namespace {

using client::GroupAccess;
using Backward = std::function<at::Tensor(const at::Tensor& incoming)>;

// A result that was computed outside autograd, with the function that differentiates it.
struct Differentiated : torch::CustomClassHolder {
  Differentiated(at::Tensor result_in, Backward backward_in)
      : result(std::move(result_in)), backward(std::move(backward_in)) {}

  at::Tensor result;
  Backward backward;
};

// NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
struct Attach : torch::autograd::Function<Attach> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& logits,
                            const c10::intrusive_ptr<Differentiated>& given) {
    // Saved so that autograd notices if they are changed in place.
    context->save_for_backward({logits});
    context->saved_data["given"] = c10::IValue::make_capsule(given);
    return std::exchange(given->result, {}).to(logits.device());
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    const at::Tensor logits = context->get_saved_variables()[0];
    const auto given = context->saved_data["given"].toCapsule();
    const at::Tensor gradient = static_cast<Differentiated&>(*given).backward(incoming[0].cpu());
    return {gradient.to(logits.options()), at::Tensor()};
  }
};
// NOLINTEND(readability-identifier-naming)

at::Tensor WithGradient(const at::Tensor& logits, const at::Tensor& result, Backward backward) {
  return Attach::apply(logits, c10::make_intrusive<Differentiated>(result, std::move(backward)));
}

struct HostLogits {
  Staged staged;
  sinkhorn::Logits logits;

  at::Tensor EmptyLike() const { return at::empty_like(staged.host()); }
};

absl::StatusOr<HostLogits> StageLogits(const at::Tensor& tensor, Group* group) {
  sinkhorn::Collective& ranks = GroupAccess::routing(group);
  if (!IsDenseFloats(tensor)) {
    return ranks.Refuse(Invalid("the logits must be a dense floating-point tensor"));
  }
  const Staged staged(tensor);
  const auto logits = sinkhorn::Logits::Create(staged.view(), tensor.sizes());
  if (!logits.ok()) return ranks.Refuse(logits.status());
  return HostLogits{staged, *logits};
}

std::span<int64_t> IntegersOf(const at::Tensor& tensor) {
  return {tensor.data_ptr<int64_t>(), static_cast<size_t>(tensor.numel())};
}

}  // namespace

absl::StatusOr<at::Tensor> MaskTokens(const at::Tensor& logits, const at::Tensor& mask) {
  if (!IsDenseFloats(logits) || !mask.defined() ||
      !at::is_expandable_to(mask.unsqueeze(-1).sizes(), logits.sizes()))
    return Invalid("the mask must have one entry for each token of the logits");
  // An additive mask has zeros for the real tokens, and would be read the wrong way round.
  if (!mask.eq(0).logical_or(mask.eq(1)).all().item<bool>())
    return Invalid("the mask must hold 1 for each real token, and 0 for padding");
  return logits.masked_fill(mask.to(logits.device()).eq(0).unsqueeze(-1), -INFINITY);
}

absl::StatusOr<BalancedTensor> LogSinkhorn(const at::Tensor& logits, Group* group,
                                           const BalanceOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const HostLogits host, StageLogits(logits, group));
  const at::Tensor plan = host.EmptyLike();
  ABSL_ASSIGN_OR_RETURN(
      Balanced balanced,
      Balance(host.logits, options, GroupAccess::routing(group), Staged(plan).view()));
  const auto backward = [host, group, scalings = balanced.scalings](const at::Tensor& incoming) {
    at::Tensor gradient = host.EmptyLike();
    const absl::Status status =
        LogPlanBackward(host.logits, scalings, Staged(incoming).view(), GroupAccess::routing(group),
                        Staged(gradient).view());
    if (!status.ok()) throw std::runtime_error(std::string(status.message()));
    return gradient;
  };
  return BalancedTensor{WithGradient(logits, plan, backward), std::move(balanced)};
}

absl::StatusOr<BalancedTensor> SinkhornBalanceLoss(const at::Tensor& logits, Group* group,
                                                   const BalanceOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const HostLogits host, StageLogits(logits, group));
  ABSL_ASSIGN_OR_RETURN(Balanced balanced,
                        Balance(host.logits, options, GroupAccess::routing(group), std::nullopt));
  // Half-precision gradients are held wider until the loss scale has been applied.
  const at::Tensor gradient =
      at::empty(logits.sizes(), at::promote_types(logits.scalar_type(), at::kFloat));
  ABSL_ASSIGN_OR_RETURN(const std::vector<double> losses,
                        BalanceLoss(host.logits, balanced.scalings, Staged(gradient).view()));
  const at::Tensor loss =
      at::empty(logits.sizes().slice(0, logits.dim() - 2), logits.scalar_type());
  Convert(View(losses), Staged(loss).view());
  const auto backward = [gradient](const at::Tensor& incoming) {
    return incoming.unsqueeze(-1).unsqueeze(-1) * gradient;
  };
  return BalancedTensor{WithGradient(logits, loss, backward), std::move(balanced)};
}

absl::StatusOr<Routed> Route(const at::Tensor& logits, Group* group, const RouteOptions& options) {
  if (options.inference) group = nullptr;
  ABSL_ASSIGN_OR_RETURN(const HostLogits host, StageLogits(logits, group));
  sinkhorn::Collective& ranks = GroupAccess::routing(group);
  if (const absl::Status valid = sinkhorn::CheckRouteOptions(options, host.logits.experts);
      !valid.ok()) {
    return ranks.Refuse(valid);
  }
  std::vector<int64_t> shape = logits.sizes().vec();
  shape.back() = options.k;
  const at::Tensor experts = at::empty(shape, at::kLong);
  RouteOptions in_mode = options;
  if (c10::InferenceMode::is_enabled()) {
    in_mode.least_tokens_an_expert =
        std::max(options.least_tokens_an_expert, kLeastTokensAnExpertInInferenceMode);
  }
  ABSL_ASSIGN_OR_RETURN(Balanced balanced,
                        sinkhorn::Route(host.logits, in_mode, ranks, IntegersOf(experts)));
  GroupAccess::ReportLoadImbalance(group, balanced.load_imbalance);
  const auto k = static_cast<size_t>(options.k);
  const at::Tensor gates = at::empty(shape, logits.scalar_type());
  Gates(host.logits, IntegersOf(experts), k, Staged(gates).view());
  const auto backward = [host, k, chosen = experts.clone()](const at::Tensor& incoming) {
    at::Tensor gradient = host.EmptyLike();
    GatesBackward(host.logits, IntegersOf(chosen), k, Staged(incoming).view(),
                  Staged(gradient).view());
    return gradient;
  };
  return Routed{experts.to(logits.device()), WithGradient(logits, gates, backward),
                std::move(balanced)};
}

absl::StatusOr<TimestepSampler> TimestepSamplerFor(const Group& group, TimestepOptions options) {
  options.rank = group.rank();
  options.world_size = group.world_size();
  return TimestepSampler::Create(options);
}

at::Tensor DrawTimesteps(const TimestepSampler& sampler, int64_t count, uint64_t step,
                         at::Device device) {
  const at::Tensor steps = at::empty({count}, at::kLong);
  sampler.Draw(step, IntegersOf(steps));
  return steps.to(device);
}

at::Tensor DrawTimesteps(const TimestepSampler& sampler, int64_t count,
                         const at::Generator& generator, at::Device device) {
  const at::Tensor seed = at::randint(int64_t{1} << 62, {}, generator,
                                      at::TensorOptions(at::kLong).device(generator.device()));
  const at::Tensor steps = at::empty({count}, at::kLong);
  sampler.DrawFrom(static_cast<uint64_t>(seed.item<int64_t>()), IntegersOf(steps));
  return steps.to(device);
}

}  // namespace gradwire
