// What training needs of a balanced plan: the balance loss, and the plan's own derivative.
// `scalings` are those that Balance found for the same logits.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/sinkhorn/balance.h"

namespace gradwire::sinkhorn {

// For each problem, the mean over this rank's real rows of KL(P || Q), where Q is the softmax of
// the logits and P the balanced plan's row; 0 without rows. `gradient` gets (Q - P) / rows.
absl::StatusOr<std::vector<double>> BalanceLoss(const Logits& logits,
                                                std::span<const double> scalings,
                                                MutableTensorView gradient);

// The gradient in this rank's logits of the sum of all ranks' losses, given each rank's gradient in
// its log plan. It differentiates the fixed point and not the sweeps, so its memory does not depend
// on their number.
absl::Status LogPlanBackward(const Logits& logits, std::span<const double> scalings,
                             TensorView plan_gradient, Collective& group,
                             MutableTensorView gradient);

}  // namespace gradwire::sinkhorn
