// Measures whether a rank keeps pulling the model in another direction than the rest, as it does
// when its data differ. Noise also makes pushes differ, but in another direction each time.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/codec/compressed_tensor.h"

namespace gradwire {

// A count sketch of a fixed sample of the parameters: a random projection, which nearly keeps inner
// products.
using Sketch = std::vector<float>;
inline constexpr size_t kSketchSize = 512;

// Adds the changes to parameters among `tensors`, and gives the share of the sample that they move.
double AddToSketch(std::span<const CompressedTensor> tensors, const Layout& layout, Sketch& sketch);

// Not thread-safe.
class Disagreement {
 public:
  struct State {
    // The sums of this window's pushes and results, and the steps in those pushes.
    Sketch own = Sketch(kSketchSize);
    Sketch common = Sketch(kSketchSize);
    uint64_t steps = 0;
    double coverage = 0;                     // The sum of those pushes' densities.
    Sketch departure = Sketch(kSketchSize);  // The running mean of the earlier windows'.
    // Of how far each window's departure has gone along that.
    uint32_t windows = 0;
    double mean = 0;
    double variance = 0;
    std::vector<double> levels = {};  // Of the last windows, oldest first.
  };

  // `layout` outlives it.
  explicit Disagreement(const Layout& layout) : layout_(layout) {}

  void AddPush(std::span<const CompressedTensor> tensors, uint64_t steps);
  void AddResult(std::span<const CompressedTensor> tensors, uint32_t contributors);
  // The share of the rank's progress that departs from the results in the same direction as before,
  // from 0 to 1. It is the highest of the last few windows, and empty for the first two or three.
  std::optional<double> level() const;

  State& state() { return state_; }

 private:
  void EndWindow(uint32_t contributors);
  void NoteDeparture(const Sketch& departure);
  void NoteLevel(double coverage);

  const Layout& layout_;
  State state_;
};

}  // namespace gradwire
