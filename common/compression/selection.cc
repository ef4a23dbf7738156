#include "common/compression/selection.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/random.h"
#include "common/compression/block_maxima.h"
#include "common/tensor/kernels.h"
#include "common/tensor/parallel.h"

namespace gradwire {
namespace {

using kernels::MagnitudeBits;

// The threshold that everything but zero reaches.
constexpr uint32_t kAnyNonzero = 1;

// Keeps the k largest entries, and returns the magnitude of the smallest of them.
uint32_t KeepLargest(size_t k, SparseForm& entries) {
  std::vector<uint32_t> keys(entries.values.size());
  std::ranges::transform(entries.values, keys.begin(), [](float x) { return MagnitudeBits(x); });
  const uint32_t cut = kernels::KthLargest(keys, k);
  auto ties = std::count(keys.begin(), keys.begin() + static_cast<ptrdiff_t>(k), cut);
  size_t kept = 0;
  const std::span indices = entries.indices;
  const std::span values = entries.values;
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t magnitude = MagnitudeBits(values[i]);
    indices[kept] = indices[i];
    values[kept] = values[i];
    kept += magnitude > cut ? 1 : 0;
    if (magnitude == cut && ties-- > 0) ++kept;
  }
  entries.indices.resize(k);
  entries.values.resize(k);
  return cut;
}

// One pass over part of the signal: the entries that reach `threshold`, or at least the k largest
// of them. Whenever too many candidates pile up the threshold rises, so memory follows k even if
// all entries are equal.
SparseForm ScanPart(const Signal& signal, size_t first, size_t end, size_t k, uint32_t threshold) {
  const size_t capacity = 3 * k + kBlockSize;
  SparseForm found;
  if (threshold != kAnyNonzero) {
    found.indices.reserve(std::min(signal.size, 2 * k));
    found.values.reserve(std::min(signal.size, 2 * k));
  }
  std::array<float, kBlockSize> scratch;
  std::array<float, kBlockSize> hit_values;
  std::array<uint32_t, kBlockSize + kernels::kCollectSlack> hits;
  for (size_t begin = first; begin < end; begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, end - begin);
    const bool adds = !signal.residual.empty() && signal.update != nullptr;
    const std::span<const float> block = signal.residual.empty()
                                             ? signal.update->Read(begin, {scratch.data(), count})
                                             : signal.residual.subspan(begin, count);
    const size_t hit_count =
        adds ? signal.update->AddAndCollect(begin, signal.residual.subspan(begin, count), threshold,
                                            hits.data())
             : kernels::Collect(block, threshold, hits.data());
    for (size_t i = 0; i < hit_count; ++i) {
      hit_values[i] = block[hits[i]];
      hits[i] += static_cast<uint32_t>(begin);
    }
    found.indices.insert(found.indices.end(), hits.data(), hits.data() + hit_count);
    found.values.insert(found.values.end(), hit_values.data(), hit_values.data() + hit_count);
    // Later entries lose ties, so they have to beat the cut.
    if (found.indices.size() > capacity) threshold = KeepLargest(k, found) + 1;
  }
  return found;
}

SparseForm Scan(const Signal& signal, size_t k, uint32_t threshold) {
  std::vector<SparseForm> parts(PartsFor(signal.size, signal.threads));
  ForEachPart(signal.size, parts.size(), [&](size_t part, size_t begin, size_t end) {
    parts[part] = ScanPart(signal, begin, end, k, threshold);
  });
  SparseForm found = std::move(parts[0]);
  for (const SparseForm& part : std::span(parts).subspan(1)) {
    found.indices.insert(found.indices.end(), part.indices.begin(), part.indices.end());
    found.values.insert(found.values.end(), part.values.begin(), part.values.end());
  }
  if (found.indices.size() > k) KeepLargest(k, found);
  return found;
}

// The magnitude that is `rank`-th largest among `count` entries, one drawn from each of `count`
// equal stretches of the signal.
uint32_t SampledThreshold(const Signal& signal, size_t count, size_t rank, uint64_t seed) {
  SeededRandom random(seed);
  std::vector<uint32_t> indices(count);
  const double stretch = static_cast<double>(signal.size) / static_cast<double>(count);
  size_t begin = 0;
  for (size_t i = 0; i < count; ++i) {
    const size_t end =
        i + 1 == count ? signal.size : static_cast<size_t>(stretch * static_cast<double>(i + 1));
    indices[i] = static_cast<uint32_t>(begin + random.Below(end - begin));
    begin = end;
  }
  std::vector<float> sample(count);
  if (!signal.residual.empty()) Update{View(signal.residual)}.Gather(indices, sample);
  if (signal.update != nullptr) signal.update->Gather(indices, sample);
  std::ranges::transform(sample, indices.begin(), MagnitudeBits);
  return std::max(kAnyNonzero, kernels::KthLargest(indices, rank));
}

// A threshold that, with near certainty, somewhat more than k entries reach.
uint32_t CautiousThreshold(const Signal& signal, size_t k, uint64_t seed) {
  const auto size = static_cast<double>(signal.size);
  const double density = static_cast<double>(k) / size;
  // A sample costs a cache miss an entry and a spare candidate far less; this balances the two.
  const double expected_hits = std::max(8.0, std::pow(static_cast<double>(k) * density, 2.0 / 3));
  const double count = expected_hits / density;
  const double rank = expected_hits + 4 * std::sqrt(expected_hits) + 1;
  if (count > size / 8 || rank > count) return kAnyNonzero;
  return SampledThreshold(signal, static_cast<size_t>(count), static_cast<size_t>(rank), seed);
}

// For when the threshold was too high. A residual already includes the update.
SparseForm ScanAgain(const Signal& signal, size_t k) {
  const Signal again = {signal.size, signal.residual.empty() ? signal.update : nullptr,
                        signal.residual, signal.threads};
  return Scan(again, k, kAnyNonzero);
}

size_t SampleSize(size_t size, double density, double fraction) {
  const double least = std::min(std::ceil(100 / density), static_cast<double>(size));
  return std::max(EntriesToKeep(size, fraction), static_cast<size_t>(least));
}

}  // namespace

size_t EntriesToKeep(size_t size, double density) {
  const double product = static_cast<double>(size) * density;
  const double nearest = std::round(product);
  const bool snaps = std::fabs(product - nearest) <= 1e-12 * nearest;
  return static_cast<size_t>(snaps ? nearest : std::ceil(product));
}

SparseForm SelectExactly(const Signal& signal, size_t k, uint64_t seed) {
  if (k == 0 || signal.size == 0) return {};
  if (signal.block_maxima != nullptr) return signal.block_maxima->Select(signal.residual, k, seed);
  const uint32_t threshold = CautiousThreshold(signal, k, seed);
  SparseForm found = Scan(signal, k, threshold);
  if (found.indices.size() == k || threshold == kAnyNonzero) return found;
  return ScanAgain(signal, k);
}

SparseForm SelectLargest(const Signal& signal, double density, double sample_fraction,
                         uint64_t seed) {
  const size_t k = EntriesToKeep(signal.size, density);
  const size_t sample_size = SampleSize(signal.size, density, sample_fraction);
  if (k == 0 || sample_size == signal.size) return SelectExactly(signal, k, seed);
  const uint32_t threshold =
      SampledThreshold(signal, sample_size, EntriesToKeep(sample_size, density), seed);
  SparseForm found = Scan(signal, k, threshold);
  if (found.indices.size() == k || threshold == kAnyNonzero ||
      kernels::PeakBits(found.values) != threshold) {
    return found;
  }
  return ScanAgain(signal, k);
}

}  // namespace gradwire
