#include "worker/client/exchange/training_facts.h"

#include <algorithm>

#include "common/base/errors.h"

namespace gradwire::client {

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
  if (type == "bool" || type.starts_with("int") || type.starts_with("uint")) return DType::kInt64;
  for (DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
    if (type == DTypeName(dtype)) return dtype;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<TensorSpec>> SpecOf(const TensorFacts& tensor) {
  // A mask may hold infinities, which have no mean.
  if (tensor.buffer && !(tensor.persistent && tensor.finite)) return std::nullopt;
  const std::optional<DType> dtype = ExchangedType(tensor.type);
  if (!dtype || !tensor.dense) {
    return Invalid(tensor.name, " is a ", tensor.dense ? "" : "sparse or nested ", "tensor of ",
                   tensor.type,
                   "; gradwire takes dense tensors of float32, float64, float16 or bfloat16");
  }
  const bool averaged = tensor.buffer || *dtype == DType::kInt64;
  return TensorSpec{tensor.name, tensor.shape, *dtype, averaged ? Role::kBuffer : Role::kParameter};
}

}  // namespace gradwire::client
