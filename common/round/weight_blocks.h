// The blocks in which promised weights travel: each tensor is cut into kBlockSize entries, and the
// blocks of all tensors are numbered in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "gradwire/tensor.h"

namespace gradwire {

// Up to 2 MB.
inline constexpr uint32_t kMostBlocksInPiece = 128;

class WeightBlocks {
 public:
  // Consecutive entries of one tensor.
  struct Stretch {
    size_t tensor;
    size_t begin;
    size_t count;
  };

  explicit WeightBlocks(const Layout& layout) {
    for (const TensorSpec& tensor : layout) {
      sizes_.push_back(tensor.size());
      starts_.push_back(starts_.back() + (tensor.size() + kBlockSize - 1) / kBlockSize);
    }
  }

  uint64_t size() const { return starts_.back(); }
  bool IsPiece(uint64_t first, uint64_t blocks) const {
    return blocks <= kMostBlocksInPiece && first <= size() && blocks <= size() - first;
  }

  // Requires blocks that the weights have.
  std::vector<Stretch> Stretches(uint64_t first, uint64_t blocks) const {
    std::vector<Stretch> stretches;
    for (const uint64_t end = first + blocks; first < end;) {
      const auto tensor =
          static_cast<size_t>(std::ranges::upper_bound(starts_, first) - starts_.begin() - 1);
      const size_t begin = (first - starts_[tensor]) * kBlockSize;
      stretches.push_back(
          {tensor, begin, std::min((end - first) * kBlockSize, sizes_[tensor] - begin)});
      first = starts_[tensor + 1];
    }
    return stretches;
  }

 private:
  std::vector<size_t> sizes_;
  std::vector<uint64_t> starts_ = {0};  // Each tensor's first block, and then the number of blocks.
};

}  // namespace gradwire
