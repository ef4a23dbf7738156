// One tensor's anchor in this process's memory; see AnchorTerms. It is computed a block at a time,
// and always to the same bits, from parts that only a round changes.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "common/codec/compressed_tensor.h"

namespace gradwire {

struct Anchor {
  struct Share {
    std::span<const float> values;
    float factor;
  };
  struct Block {
    alignas(double) std::array<std::byte, kBlockSize * sizeof(double)> bytes;
  };

  TensorView published;
  std::vector<Share> shares = {};
  const CompressedTensor* push = nullptr;  // Null if there is none.
  float push_share = 0;

  bool is_published() const { return shares.empty() && push == nullptr; }

  // Up to kBlockSize entries, from a multiple of that. They may be written to `scratch`.
  TensorView Read(size_t begin, size_t count, Block& scratch) const;
  // model = anchor, rounded to the model's type.
  void CopyTo(MutableTensorView model, int threads) const;
  // Whether the model has the bits that CopyTo would give it, in one of `parts` interleaved parts.
  bool Matches(TensorView model, size_t parts = 1, uint64_t part = 0) const;
};

}  // namespace gradwire
