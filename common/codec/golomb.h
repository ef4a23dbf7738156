// Golomb-Rice coding of ascending indices, by the gaps between them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/bit_stream.h"

namespace gradwire {

inline constexpr int kMaxRiceParameter = 27;

// The number of remainder bits that is best for `count` of `size` entries placed at random.
int RiceParameter(size_t count, size_t size);

// The mean length of that code. Requires a count below the size.
double ExpectedRiceBits(size_t count, size_t size);

// The exact length of the code for `indices` with `parameter` remainder bits.
uint64_t RiceBits(std::span<const uint32_t> indices, int parameter);

struct RiceCode {
  int parameter = 0;
  uint64_t bits = 0;
};

// The shortest code for these very indices, which cluster in real tensors.
RiceCode CheapestRiceCode(std::span<const uint32_t> indices, size_t size);

void WriteRice(std::span<const uint32_t> indices, int parameter, BitWriter& out);

// Refuses an index of `size` or more, and a count that the remaining bits cannot hold.
absl::StatusOr<std::vector<uint32_t>> ReadRice(uint64_t count, size_t size, int parameter,
                                               BitReader& in);

}  // namespace gradwire
