#include "common/compression/quantize.h"

#include <array>
#include <bit>
#include <cmath>

#include "hwy/base.h"

namespace gradwire {
namespace {

// Towards zero wherever the nearest value is over `limit`.
void RoundToBFloat16(std::span<float> values, float limit) {
  for (float& value : values) {
    const float nearest = hwy::F32FromBF16(hwy::BF16FromF32(value));
    const auto truncated = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xffff0000U);
    value = std::fabs(nearest) <= limit ? nearest : truncated;
  }
}

// Splits the magnitudes at their mean, and gives each group its own mean.
void RoundToTwoLevels(std::span<float> values) {
  double mean = 0;
  for (float value : values) mean += std::fabs(value);
  mean /= static_cast<double>(values.size());
  const auto group = [mean](float value) -> size_t { return std::fabs(value) > mean ? 1 : 0; };
  std::array<double, 2> sums = {};
  std::array<double, 2> counts = {};
  for (float value : values) {
    sums[group(value)] += std::fabs(value);
    counts[group(value)] += 1;
  }
  for (float& value : values) {
    value = std::copysign(static_cast<float>(sums[group(value)] / counts[group(value)]), value);
  }
}

void RoundToMeanMagnitude(std::span<float> values) {
  double sum = 0;
  for (float value : values) sum += std::fabs(value);
  const auto mean = static_cast<float>(sum / static_cast<double>(values.size()));
  for (float& value : values) value = std::copysign(mean, value);
}

}  // namespace

void Quantize(SparseForm& entries, ValueCoding coding, float limit) {
  entries.coding = coding;
  if (entries.values.empty()) return;
  if (coding == ValueCoding::kBFloat16) RoundToBFloat16(entries.values, limit);
  if (coding == ValueCoding::kTwoBit) RoundToTwoLevels(entries.values);
  if (coding == ValueCoding::kSign) RoundToMeanMagnitude(entries.values);
}

}  // namespace gradwire
