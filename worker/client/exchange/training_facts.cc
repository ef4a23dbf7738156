#include "worker/client/exchange/training_facts.h"

#include <algorithm>

#include "common/base/errors.h"

namespace gradwire::client {
namespace {

// Whether it is a buffer that a normalisation layer updates as it trains.
bool IsRunningStatistic(const TensorFacts& tensor) {
  const std::string_view name = tensor.name;
  return tensor.buffer && (name.ends_with("running_mean") || name.ends_with("running_var") ||
                           name.ends_with("num_batches_tracked"));
}

}  // namespace

OptimizerMomentum MomentumOf(std::span<const GroupFacts> groups) {
  const auto has_momentum = [](const GroupFacts& group) { return group.momentum != 0; };
  const auto plain = [&](const GroupFacts& group) {
    return group.kind != GroupFacts::Kind::kOther && group.dampening == 0 && !group.nesterov &&
           group.momentum == groups[0].momentum;
  };
  const bool sgd = std::ranges::all_of(
      groups, [](const GroupFacts& group) { return group.kind != GroupFacts::Kind::kOther; });
  if (std::ranges::none_of(groups, has_momentum)) return {.of_sgd = sgd};
  return {true,
          std::ranges::all_of(groups, plain) ? std::optional(groups[0].momentum) : std::nullopt,
          sgd};
}

bool StepsPlainly(std::span<const GroupFacts> groups, bool momentum_is_replaced) {
  return std::ranges::all_of(groups, [&](const GroupFacts& group) {
    return group.kind == GroupFacts::Kind::kSgd && group.weight_decay == 0 && !group.maximize &&
           (group.momentum == 0 || momentum_is_replaced);
  });
}

std::optional<DType> ExchangedType(std::string_view type) {
  for (uint8_t number = 0; number <= static_cast<uint8_t>(DType::kBool); ++number) {
    if (type == DTypeName(static_cast<DType>(number))) return static_cast<DType>(number);
  }
  return std::nullopt;
}

Sharing SharingOf(const TensorFacts& tensor, Frozen frozen) {
  if (tensor.choice) return *tensor.choice;
  const std::optional<DType> dtype = tensor.dense ? ExchangedType(tensor.type) : std::nullopt;
  // A mask may hold infinities, which have no mean.
  if (tensor.buffer && !(tensor.persistent && tensor.finite)) return Sharing::kLocal;
  if (!tensor.held && (frozen == Frozen::kLocal || !dtype))
    return tensor.held_by_another || IsRunningStatistic(tensor) ? Sharing::kLocal
                                                                : Sharing::kFrozen;
  return tensor.buffer || (dtype && !IsFloat(*dtype)) ? Sharing::kLossless : Sharing::kCompressed;
}

absl::StatusOr<TensorSpec> SpecOf(const TensorFacts& tensor, Sharing sharing) {
  const std::optional<DType> dtype = ExchangedType(tensor.type);
  if (!dtype || !tensor.dense) {
    return Invalid(tensor.name, " is a ", tensor.dense ? "" : "sparse or nested ", "tensor of ",
                   tensor.type,
                   "; gradwire takes dense tensors of float32, float64, float16 or bfloat16");
  }
  return TensorSpec{tensor.name,
                    tensor.shape,
                    *dtype,
                    sharing == Sharing::kLossless ? Role::kBuffer : Role::kParameter,
                    tensor.export_names,
                    tensor.complex,
                    tensor.held};
}

}  // namespace gradwire::client
