// The anchor is where a worker's last round left a tensor of its model:
//
//   published weights + a share of the residual + a share of the push in flight.
//
// What the tensor has beyond that, training has done since. The anchor is never stored: it is
// computed, a block at a time and always to the same bits, from parts that only a round changes.
#pragma once

#include <span>

#include "common/codec/compressed_tensor.h"
#include "common/round/auto_rule.h"

namespace gradwire {

struct Anchor {
  TensorView published;
  std::span<float> residual;               // Empty if there is none.
  const CompressedTensor* push = nullptr;  // Null if there is none.
  AnchorShares shares = {};

  // residual = decay * residual + (model - anchor). Requires a residual.
  void TakeSteps(TensorView model, float decay, int threads) const;
  // model = anchor, rounded to the model's type.
  void CopyTo(MutableTensorView model, int threads) const;
  // Whether the model has the bits that CopyTo would give it, in one of `parts` interleaved parts.
  bool Matches(TensorView model, size_t parts, uint64_t part) const;
};

}  // namespace gradwire
