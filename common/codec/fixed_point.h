// Logarithms and powers of two in integers, so that every processor computes the same. Both run in
// straight lines between 256 points of each octave, and never fall where the true function rises.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace gradwire::fixed {

inline constexpr int kPointBits = 24;
using Points = std::array<uint32_t, 257>;

// floor(2^24 * log2(x / 2^62)) for x from 2^62 and below 2^63, a bit for each squaring.
constexpr uint32_t ExactLog2(uint64_t x) {
  uint32_t log = 0;
  for (int bit = 0; bit < kPointBits; ++bit) {
    x = static_cast<uint64_t>((static_cast<__uint128_t>(x) * x) >> 62);
    log = log << 1 | static_cast<uint32_t>(x >> 63);
    x >>= x >> 63;
  }
  return log;
}

// floor(2^24 * log2(1 + i / 256)).
inline constexpr Points kLogPoints = [] {
  Points points = {};
  for (uint64_t i = 0; i < 256; ++i) points[i] = ExactLog2((256 + i) << 54);
  points[256] = 1 << kPointBits;
  return points;
}();

// floor(2^24 * 2^(-i / 256)).
inline constexpr Points kPowerPoints = [] {
  constexpr uint64_t kStep = 0x7fa765aca88f6452;  // 2^63 * 2^(-1 / 256)
  Points points = {};
  uint64_t power = uint64_t{1} << 63;
  for (uint32_t& point : points) {
    point = static_cast<uint32_t>(power >> (63 - kPointBits));
    power = static_cast<uint64_t>((static_cast<__uint128_t>(power) * kStep) >> 63);
  }
  points[256] = 1 << (kPointBits - 1);
  return points;
}();

// 2^32 * log2(x), for x from 1.
constexpr uint64_t Log2(uint32_t x) {
  const int octave = static_cast<int>(std::bit_width(x)) - 1;
  const auto fraction = static_cast<uint32_t>(uint64_t{x} << (32 - octave));
  const uint64_t low = kLogPoints[fraction >> 24];
  const uint64_t rise = kLogPoints[(fraction >> 24) + 1] - low;
  return (static_cast<uint64_t>(octave) << 32) + (low << 8) +
         ((rise * (fraction & 0xffffff)) >> 16);
}

// 2^32 * 2^(-x / 2^32).
constexpr uint64_t NegativePower(uint64_t x) {
  if (x >> 32 > 32) return 0;
  const auto fraction = static_cast<uint32_t>(x);
  const uint64_t high = kPowerPoints[fraction >> 24];
  const uint64_t fall = high - kPowerPoints[(fraction >> 24) + 1];
  return ((high << 8) - ((fall * (fraction & 0xffffff)) >> 16)) >> (x >> 32);
}

}  // namespace gradwire::fixed
