// Measures whether the ranks keep pulling the model in different directions, as they do when their
// data differ. Noise also makes pushes differ, but in another direction each time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <valarray>

#include "common/codec/compressed_tensor.h"

namespace gradwire::server {

// A count sketch: a random projection, which nearly keeps inner products. That of a sum is the sum
// of the sketches.
using Sketch = std::valarray<float>;
inline constexpr size_t kSketchSize = 512;

// Of the changes to parameters. The tensors may be slices.
Sketch SketchOf(std::span<const CompressedTensor> tensors, const Layout& layout);

// Not thread-safe.
class Disagreement {
 public:
  void AddPush(uint32_t rank, const Sketch& sketch);
  // `steps` are the fewest of the round's pushes.
  void EndRound(uint64_t steps);
  // The share of a rank's progress that departs from the others' in the same direction as before,
  // for the rank where it is highest. Empty until two windows of rounds have passed.
  std::optional<double> level() const {
    return levels_.empty() ? std::nullopt : std::optional(levels_.back());
  }
  // The highest of the last few levels. Empty until there are two, as one may be low by chance.
  std::optional<double> recent_peak() const {
    return levels_.size() < 2 ? std::nullopt : std::optional(std::ranges::max(levels_));
  }

 private:
  struct Rank {
    Sketch progress = Sketch(kSketchSize);  // In this window.
    // Of the last window: the progress across the direction of all ranks', over the progress's
    // norm.
    std::optional<Sketch> departure;
    std::optional<double> level;
  };

  void EndWindow();

  std::map<uint32_t, Rank> ranks_;
  uint64_t steps_ = 0;
  std::deque<double> levels_;  // Of the last windows, oldest first.
};

}  // namespace gradwire::server
