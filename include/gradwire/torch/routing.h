// Sinkhorn-balanced expert routing and stratified timesteps for LibTorch programs.
//
// Logits have the shape (..., tokens, experts). With a `group`, the tokens are this rank's part,
// and all ranks must make the same calls in the same order, backward passes included; the group
// must outlive those. An error in a backward pass is thrown. A token whose logits are all -infinity
// is padding, and takes no part in the plan, the loss or the capacity.
#pragma once

#include <optional>

#include "ATen/core/Generator.h"
#include "ATen/core/Tensor.h"
#include "gradwire/group.h"
#include "gradwire/sinkhorn.h"
#include "gradwire/timesteps.h"

namespace gradwire {

// Makes padding of the tokens for which `mask`, of the shape (..., tokens), is false or 0.
absl::StatusOr<at::Tensor> MaskTokens(const at::Tensor& logits, const at::Tensor& mask);

struct BalancedTensor {
  at::Tensor tensor;
  Balanced outcome;  // Says whether each problem converged.
};

// The log plan, whose rows sum to 1/tokens and columns to 1/experts. Over a group, its gradient is
// that of the sum of all ranks' losses.
absl::StatusOr<BalancedTensor> LogSinkhorn(const at::Tensor& logits, Group* group = nullptr,
                                           const BalanceOptions& options = {});

// For each problem, the mean over this rank's tokens of KL(plan || softmax), the plan held
// constant.
absl::StatusOr<BalancedTensor> SinkhornBalanceLoss(const at::Tensor& logits, Group* group = nullptr,
                                                   const BalanceOptions& options = {});

struct Routed {
  // Both are (..., tokens, k). A dropped slot has expert -1 and gate 0.
  at::Tensor experts;
  at::Tensor gates;  // Carries gradient.
  Balanced outcome;
};

absl::StatusOr<Routed> Route(const at::Tensor& logits, Group* group = nullptr,
                             const RouteOptions& options = {});

// With the group's rank and world size in place of the options'.
absl::StatusOr<TimestepSampler> TimestepSamplerFor(const Group& group, TimestepOptions options);

// `count` int64 draws: those of training step `step` under the sampler's seed, or from `generator`.
at::Tensor DrawTimesteps(const TimestepSampler& sampler, int64_t count, uint64_t step,
                         at::Device device = at::kCPU);
at::Tensor DrawTimesteps(const TimestepSampler& sampler, int64_t count,
                         const at::Generator& generator, at::Device device = at::kCPU);

}  // namespace gradwire
