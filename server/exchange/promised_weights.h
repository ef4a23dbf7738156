// The server's copy of weights that are still arriving. Rounds go on meanwhile, so each piece is
// brought up to date as it arrives, and then kept so.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/round/weight_blocks.h"
#include "common/round/weights.h"
#include "server/exchange/result_ring.h"

namespace gradwire::server {

// Not thread-safe.
class PromisedWeights {
 public:
  // `layout` outlives it.
  explicit PromisedWeights(const Layout& layout);

  // Adds a round's decoded result.
  void Apply(std::span<const CompressedTensor> result);
  // `ring` has every round so far. An error changes nothing.
  absl::Status Add(const v1::Piece& piece, const ResultRing& ring);
  // Up to that many missing blocks. Successive calls go round the weights, so ranks get different
  // blocks, and what one never sends is asked of another. Requires !whole().
  v1::SupplyResponse AskForPiece(uint32_t most_blocks);

  bool whole() const { return missing_ == 0; }
  uint64_t percent() const { return 100 - 100 * missing_ / std::max<uint64_t>(1, blocks_.size()); }
  // Requires whole().
  absl::StatusOr<Weights> Take() && { return Weights::FromTensors(std::move(tensors_)); }

 private:
  const Layout& layout_;
  const WeightBlocks blocks_;
  std::vector<Tensor> tensors_;
  std::vector<bool> arrived_;
  uint64_t missing_;
  uint64_t next_ = 0;
};

}  // namespace gradwire::server
