// The largest magnitude in each cache line of a residual. Where only a few entries change in a
// round, selecting through these reads a sixteenth of what a pass over the residual does.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/compression/selection.h"

namespace gradwire {

class BlockMaxima {
 public:
  // Whether they save time in a round that changes `changes` of `size` entries.
  static bool SaveTime(size_t size, size_t changes) { return changes * kLine * 4 < size; }

  explicit BlockMaxima(std::span<const float> residual);

  // Call after the entries at `indices` have changed.
  void Refresh(std::span<const float> residual, std::span<const uint32_t> indices);

  // The same entries as SelectExactly.
  SparseForm Select(std::span<const float> residual, size_t k, uint64_t seed) const;

 private:
  static constexpr size_t kLine = 16;

  static void Prefetch(std::span<const float> residual, size_t line);
  void Measure(std::span<const float> residual, size_t line);

  std::vector<float> peaks_;
};

}  // namespace gradwire
