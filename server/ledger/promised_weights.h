// The server's copy of weights that are still arriving. Rounds go on meanwhile, so the pieces are
// brought up to date once all are there.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/round/weight_blocks.h"
#include "common/round/weights.h"
#include "server/ledger/result_ring.h"

namespace gradwire::server {

// Not thread-safe.
class PromisedWeights {
 public:
  // `layout` outlives it.
  explicit PromisedWeights(const Layout& layout);

  // An error changes nothing.
  absl::Status Add(const v1::Piece& piece);
  // Up to that many missing blocks. Successive calls go round the weights, so ranks get different
  // blocks, and what one never sends is asked of another. Requires !whole().
  v1::SupplyResponse AskForPiece(uint32_t most_blocks);

  bool whole() const { return missing_ == 0; }
  uint64_t percent() const { return 100 - 100 * missing_ / std::max<uint64_t>(1, blocks_.size()); }
  struct Taken {
    Weights present;
    // If rounds have finished, and every piece was of the first weights.
    std::optional<Weights> first;
  };
  // Requires whole(), and a ring that has every round so far.
  absl::StatusOr<Taken> Take(const ResultRing& ring) &&;

 private:
  const Layout& layout_;
  const WeightBlocks blocks_;
  std::vector<Tensor> tensors_;
  std::vector<bool> arrived_;
  std::vector<uint64_t> versions_;  // Of each block.
  uint64_t missing_;
  uint64_t next_ = 0;
};

}  // namespace gradwire::server
