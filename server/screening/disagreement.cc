#include "server/screening/disagreement.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/base/random.h"

namespace gradwire::server {
namespace {

// Momentum makes noise last for about ten steps.
constexpr uint64_t kWindowSteps = 32;
constexpr size_t kRecentWindows = 4;
constexpr double kClearLevel = 0.3;

double Dot(const Sketch& a, const Sketch& b) {
  return std::inner_product(std::begin(a), std::end(a), std::begin(b), 0.0, std::plus(),
                            [](double x, double y) { return x * y; });
}

}  // namespace

Sketch SketchOf(std::span<const CompressedTensor> tensors, const Layout& layout) {
  Sketch sketch(kSketchSize);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (layout[i].role != Role::kParameter || tensors[i].replaces) continue;
    const auto add = [&](size_t index, float value) {
      const uint64_t hash = SeededRandom(uint64_t{i} << 32 | index).Next();
      sketch[hash % kSketchSize] += (static_cast<float>(hash >> 63) * 2 - 1) * value;
    };
    if (const auto* sparse = std::get_if<SparseForm>(&tensors[i].form)) {
      for (size_t k = 0; k < sparse->indices.size(); ++k)
        add(sparse->indices[k], sparse->values[k]);
    } else if (!tensors[i].absent()) {
      for (size_t begin = 0; begin < tensors[i].size; begin += kBlockSize) {
        std::array<float, kBlockSize> storage = {};
        const std::span block(storage.data(), std::min(kBlockSize, tensors[i].size - begin));
        AddTo(tensors[i], 1, MutableView(block), begin);
        for (size_t k = 0; k < block.size(); ++k) add(begin + k, block[k]);
      }
    }
  }
  return sketch;
}

void Disagreement::AddPush(uint32_t rank, const Sketch& sketch) { ranks_[rank].progress += sketch; }

void Disagreement::EndRound(uint64_t steps) {
  steps_ += steps;
  if (steps_ >= kWindowSteps) EndWindow();
}

// Only what lies across the common direction counts, since a faster rank gets further along it.
void Disagreement::EndWindow() {
  steps_ = 0;
  std::erase_if(ranks_, [](const auto& rank) {
    return !std::isnormal(Dot(rank.second.progress, rank.second.progress));
  });
  Sketch common(kSketchSize);
  for (const auto& [number, rank] : ranks_) common += rank.progress;
  const double squared = Dot(common, common);
  std::optional<double> highest;
  for (auto& [number, rank] : ranks_) {
    const Sketch progress = std::exchange(rank.progress, Sketch(kSketchSize));
    const auto along = static_cast<float>(squared > 0 ? Dot(progress, common) / squared : 0);
    Sketch departure =
        (progress - along * common) / static_cast<float>(std::sqrt(Dot(progress, progress)));
    if (rank.departure) {
      const double kept = Dot(departure, *rank.departure);
      rank.level = std::lerp(rank.level.value_or(kept), kept, 0.25);
      highest = std::max(highest, rank.level);
    }
    rank.departure = std::move(departure);
  }
  if (highest && ranks_.size() > 1) levels_.push_back(*highest);
  // Near an optimum noise hides a difference in the data, so one that has been clear is kept.
  if (levels_.size() > kRecentWindows)
    levels_.erase(levels_.begin() + (levels_.front() > kClearLevel ? 1 : 0));
}

}  // namespace gradwire::server
