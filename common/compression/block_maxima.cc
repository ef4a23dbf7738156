#include "common/compression/block_maxima.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/tensor/huge_pages.h"
#include "common/tensor/kernels.h"

namespace gradwire {
namespace {

constexpr size_t kLinesAhead = 16;

SparseForm LargestOf(std::span<const float> values, size_t k, uint64_t seed) {
  const Update update = {View(values)};
  return SelectExactly({values.size(), &update}, k, seed);
}

}  // namespace

BlockMaxima::BlockMaxima(std::span<const float> residual)
    : peaks_(ZerosInHugePages<float>((residual.size() + kLine - 1) / kLine)) {
  for (size_t line = 0; line < peaks_.size(); ++line) Measure(residual, line);
}

void BlockMaxima::Measure(std::span<const float> residual, size_t line) {
  const std::span rest = residual.subspan(line * kLine);
  peaks_[line] = std::bit_cast<float>(kernels::PeakBits(rest.first(std::min(kLine, rest.size()))));
}

// A line may straddle two of the cache's.
void BlockMaxima::Prefetch(std::span<const float> residual, size_t line) {
  __builtin_prefetch(&residual[line * kLine]);
  __builtin_prefetch(&residual[std::min(residual.size(), (line + 1) * kLine) - 1]);
}

void BlockMaxima::Refresh(std::span<const float> residual, std::span<const uint32_t> indices) {
  for (size_t i = 0; i < indices.size(); ++i) {
    if (i + kLinesAhead < indices.size()) {
      __builtin_prefetch(&peaks_[indices[i + kLinesAhead] / kLine], 1);
      Prefetch(residual, indices[i + kLinesAhead] / kLine);
    }
    Measure(residual, indices[i] / kLine);
  }
}

// Lines rank as their best entries do, ties included. So an entry outside the best k lines has k
// entries ahead of it.
SparseForm BlockMaxima::Select(std::span<const float> residual, size_t k, uint64_t seed) const {
  const SparseForm best = LargestOf(peaks_, k, seed);
  const std::vector<uint32_t>& lines = best.indices;
  std::vector<float, ReusingAllocator<float>> gathered(lines.size() * kLine);
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i + kLinesAhead < lines.size()) Prefetch(residual, lines[i + kLinesAhead]);
    const std::span rest = residual.subspan(lines[i] * kLine);
    const std::span out(&gathered[i * kLine], kLine);
    if (rest.size() >= kLine) {
      std::memcpy(out.data(), rest.data(), kLine * sizeof(float));
    } else {
      std::fill(std::ranges::copy(rest, out.begin()).out, out.end(), 0.0F);
    }
  }
  SparseForm found = LargestOf(gathered, k, seed);
  for (uint32_t& index : found.indices) {
    index = static_cast<uint32_t>(lines[index / kLine] * kLine + index % kLine);
  }
  return found;
}

}  // namespace gradwire
