// Deep Gradient Compression (Lin et al., arXiv 1712.01887): the largest entries, with their values.
// Its momentum correction, masking and clipping span rounds and tensors, and are in Uplink.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "common/compression/bit_counts.h"
#include "common/compression/method.h"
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

CompressedTensor CompressDgc(const Signal& signal, const Compressor& compressor,
                             const RoundSettings& round) {
  SparseForm entries = SelectForRound(signal, compressor, round);
  if (compressor.value_bits == 16) {
    entries.coding = ValueCoding::kBFloat16;
    RoundToBFloat16(entries.values, round.max_magnitude);
  } else if (compressor.value_bits == 2 && !entries.values.empty()) {
    entries.coding = ValueCoding::kTwoBit;
    RoundToTwoLevels(entries.values);
  }
  return {signal.size, std::move(entries)};
}

}  // namespace

extern const MethodInfo kDgcMethod = {
    .method = Method::kDgc,
    .name = "dgc",
    .feedback = Feedback::kResidual,
    .settings = {"density", "sample_fraction", "value_bits", "momentum", "clip_norm",
                 "warmup_rounds"},
    .compress = CompressDgc,
    .nominal_bits = [](const CompressedTensor& tensor) -> uint64_t {
      return 48 * NonzeroIndices(tensor).size();
    },
};

}  // namespace gradwire
