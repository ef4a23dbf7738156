// Giving each token k experts, within a capacity that holds over the whole group.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "common/sinkhorn/balance.h"

namespace gradwire::sinkhorn {

inline constexpr int64_t kDropped = -1;

// Refuses a k or a capacity factor that is out of range.
absl::Status CheckRouteOptions(const RouteOptions& options, size_t experts);

// Fills `experts`, which is problems by tokens by k, with each token's best first. The result is
// that of one process with all ranks' rows in rank order. All ranks get the same error.
absl::StatusOr<Balanced> Route(const Logits& logits, const RouteOptions& options, Collective& group,
                               std::span<int64_t> experts);

// The gate of each slot: the sigmoid of the raw logit for k = 1, and otherwise its softmax over all
// experts. A dropped slot gets 0.
void Gates(const Logits& logits, std::span<const int64_t> experts, size_t k,
           MutableTensorView gates);

// The gradient in the logits, given that in the gates.
void GatesBackward(const Logits& logits, std::span<const int64_t> experts, size_t k,
                   TensorView gate_gradient, MutableTensorView gradient);

}  // namespace gradwire::sinkhorn
