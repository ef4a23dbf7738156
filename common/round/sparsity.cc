#include "common/round/sparsity.h"
#include "common/codec/record_tag.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/base/bytes.h"
#include "common/codec/bit_stream.h"
#include "common/codec/golomb.h"
#include "common/compression/selection.h"

namespace gradwire {
namespace {

// The quotients of all gaps add up to no more than the quotient of their sum.
uint64_t MostPositionBits(uint64_t count, uint64_t size) {
  if (!record::WorthListing(count, size)) return size;
  const auto bits = [&](int parameter) {
    return count * (parameter + 1) + ((size - count) >> parameter);
  };
  const int parameter =
      std::min(static_cast<int>(std::bit_width(size / count)) - 1, kMaxRiceParameter);
  return std::min(bits(parameter), bits(parameter - 1));
}

}  // namespace

uint64_t MostBytes(std::span<const size_t> sizes, Sparsity sparsity) {
  const size_t value_bits = BitsPerValue(sparsity.coding);
  const size_t levels = value_bits <= 2 ? value_bits : 0;
  uint64_t bytes = 0;
  for (size_t size : sizes) {
    const size_t count = EntriesToKeep(size, sparsity.density);
    bytes += 1 + VarintBytes(count) + levels * sizeof(float);
    if (count > 0) bytes += BytesForBits(MostPositionBits(count, size) + count * value_bits);
  }
  return bytes;
}

Sparsity SparsityWithin(std::span<const size_t> sizes, uint64_t bytes, double most_density) {
  for (ValueCoding coding :
       {ValueCoding::kFloat32, ValueCoding::kBFloat16, ValueCoding::kTwoBit, ValueCoding::kSign}) {
    if (MostBytes(sizes, {most_density, coding}) <= bytes) return {most_density, coding};
  }
  constexpr int kHalvings = 16;
  double fits = kSparsest.density;
  double too_dense = most_density;
  for (int i = 0; i < kHalvings; ++i) {
    const double middle = std::sqrt(fits * too_dense);
    (MostBytes(sizes, {middle}) <= bytes ? fits : too_dense) = middle;
  }
  return {fits};
}

}  // namespace gradwire
