#include "common/round/disagreement.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/base/random.h"

namespace gradwire {
namespace {

// Momentum makes noise last for about ten steps.
constexpr uint64_t kWindowSteps = 32;
constexpr uint32_t kAveragedWindows = 6;
constexpr size_t kRecentWindows = 4;
constexpr double kClearLevel = 0.3;

constexpr size_t kRunEntries = 64;
constexpr size_t kSampledRuns = 512;

double InnerProduct(const Sketch& a, const Sketch& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                            [](double x, double y) { return x * y; });
}

}  // namespace

// Every tensor has the same share of the sample, because different data show most in small ones,
// such as a classifier's last layer.
double AddToSketch(std::span<const CompressedTensor> tensors, const Layout& layout,
                   Sketch& sketch) {
  const auto parameters =
      static_cast<size_t>(std::ranges::count(layout, Role::kParameter, &TensorSpec::role));
  size_t entries = 0;
  int64_t zeros = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const CompressedTensor& tensor = tensors[i];
    if (layout[i].role != Role::kParameter || tensor.replaces || tensor.absent()) continue;
    const size_t runs = (tensor.size + kRunEntries - 1) / kRunEntries;
    const size_t sampled = std::min(runs, std::max<size_t>(kSampledRuns / parameters, 1));
    for (size_t n = 0; n < sampled; ++n) {
      const size_t begin = (2 * n + 1) * runs / (2 * sampled) * kRunEntries;
      std::array<float, kRunEntries> run = {};
      const std::span part(run.data(), std::min(kRunEntries, tensor.size - begin));
      AddTo(tensor, 1, MutableView(part), begin);
      entries += part.size();
      zeros += std::ranges::count(part, 0.0F);
      SeededRandom hash(i, n);
      const uint64_t signs = hash.Next();
      float* const sums = &sketch[hash.Below(kSketchSize / kRunEntries) * kRunEntries];
      for (size_t k = 0; k < kRunEntries; ++k)
        sums[k] += (static_cast<float>(static_cast<int>(signs >> k & 1)) * 2 - 1) * run[k];
    }
  }
  return entries > 0 ? 1 - static_cast<double>(zeros) / static_cast<double>(entries) : 0;
}

void Disagreement::AddPush(std::span<const CompressedTensor> tensors, uint64_t steps) {
  state_.coverage += AddToSketch(tensors, layout_, state_.own);
  state_.steps += steps;
}

void Disagreement::AddResult(std::span<const CompressedTensor> tensors, uint32_t contributors) {
  AddToSketch(tensors, layout_, state_.common);
  if (state_.steps >= kWindowSteps) EndWindow(contributors);
}

// What lies along the results does not count, since a faster rank gets further that way. No speed
// explains going against them, or going far while they stand still.
void Disagreement::EndWindow(uint32_t contributors) {
  constexpr double kMostLead = 16;
  Sketch departure = std::exchange(state_.own, Sketch(kSketchSize));
  const Sketch common = std::exchange(state_.common, Sketch(kSketchSize));
  const double coverage = std::exchange(state_.coverage, 0);
  state_.steps = 0;
  const double norm = std::sqrt(InnerProduct(departure, departure));
  const double squared = InnerProduct(common, common);
  if (contributors < 2 || !std::isnormal(norm) || !std::isfinite(squared)) return;
  const double along = std::clamp(squared > 0 ? InnerProduct(departure, common) / squared : 0, 0.0,
                                  kMostLead * contributors);
  for (size_t k = 0; k < kSketchSize; ++k)
    departure[k] = static_cast<float>((departure[k] - along * common[k]) / norm);
  NoteDeparture(departure);
  if (state_.windows > 0) NoteLevel(coverage);
  for (size_t k = 0; k < kSketchSize; ++k)
    state_.departure[k] += (departure[k] - state_.departure[k]) / 4;
}

// The first variance is the one that chance would give.
void Disagreement::NoteDeparture(const Sketch& departure) {
  State& s = state_;
  const bool first = std::ranges::count(s.departure, 0.0F) == kSketchSize && s.windows == 0;
  if (first && std::ranges::count(departure, 0.0F) < std::ssize(departure)) return;
  const double norm = std::max(std::sqrt(InnerProduct(s.departure, s.departure)), 1e-20);
  const double kept = InnerProduct(departure, s.departure) / norm;
  s.windows = std::min(s.windows + 1, kAveragedWindows);
  const double before = std::exchange(s.mean, s.mean + (kept - s.mean) / s.windows);
  if (s.windows == 1) {
    s.variance = 0;
    for (size_t k = 0; k < kSketchSize; ++k) {
      const double term = departure[k] * (s.departure[k] / norm);
      s.variance += term * term;
    }
  } else {
    s.variance += ((kept - before) * (kept - s.mean) - s.variance) / s.windows;
  }
}

// In a model of few weights, noise often takes the same direction twice, so a level is the mean
// less two standard errors. Sparse pushes name other entries in each window, which hides part of
// what lasts. What stands clear of the noise is scaled up for that.
void Disagreement::NoteLevel(double coverage) {
  constexpr double kNoiseLevel = 0.08;
  constexpr double kLeastCoverage = 1.0 / 16;
  State& s = state_;
  double level = s.mean - 2 * std::sqrt(s.variance / s.windows);
  if (level > kNoiseLevel)
    level =
        kNoiseLevel + (level - kNoiseLevel) / std::sqrt(std::clamp(coverage, kLeastCoverage, 1.0));
  s.levels.push_back(std::clamp(level, 0.0, 1.0));
  if (s.levels.size() <= kRecentWindows) return;
  // Noise near an optimum hides a difference in the data, and so does correcting for it.
  if (s.levels[0] > kClearLevel) s.levels[1] = std::max(s.levels[0], s.levels[1]);
  s.levels.erase(s.levels.begin());
}

// One level may be low by chance.
std::optional<double> Disagreement::level() const {
  const std::vector<double>& levels = state_.levels;
  if (levels.empty() || (levels.size() == 1 && levels[0] <= kClearLevel)) return std::nullopt;
  return std::ranges::max(levels);
}

}  // namespace gradwire
