#include "common/tensor/bit_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/crc/crc32c.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/tensor/bit_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradwire::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Words = hn::CappedTag<uint64_t, 8>;

// The sum of the bits that are set in `transform(word ^ flip)`, which must keep zero at zero.
template <typename Transform>
HWY_INLINE size_t CountAfter(const uint64_t* words, size_t n, uint64_t flip, Transform transform) {
  const Words d;
  const auto flips = hn::Set(d, flip);
  auto counts = hn::Zero(d);
  const auto add = [&](hn::Vec<Words> some) HWY_ATTR {
    counts = hn::Add(counts, hn::PopulationCount(transform(hn::Xor(some, flips))));
  };
  size_t i = 0;
  for (; i + hn::Lanes(d) <= n; i += hn::Lanes(d)) add(hn::LoadU(d, words + i));
  if (i < n) add(hn::LoadNOr(flips, d, words + i, n - i));
  return hn::ReduceSum(d, counts);
}

size_t CountBitsImpl(const uint64_t* words, size_t n) {
  return CountAfter(words, n, 0, [](hn::Vec<Words> some) HWY_ATTR { return some; });
}

size_t CountNibblesImpl(const uint64_t* words, size_t n, uint64_t flip) {
  return CountAfter(words, n, flip, [](hn::Vec<Words> some) HWY_ATTR {
    some = hn::Or(some, hn::ShiftRight<2>(some));
    return hn::And(hn::Or(some, hn::ShiftRight<1>(some)), hn::Set(Words(), kNibbleFirsts));
  });
}

uint32_t SumOfHashesImpl(const uint32_t* words, size_t n) {
  const hn::ScalableTag<uint32_t> d;
  const auto step = hn::Set(d, static_cast<uint32_t>(hn::Lanes(d)) * kHashStride);
  auto factors = hn::Add(hn::Mul(hn::Iota(d, 0), hn::Set(d, kHashStride)), hn::Set(d, 1));
  auto sums = hn::Zero(d);
  const auto add = [&](hn::Vec<decltype(d)> some) HWY_ATTR {
    sums = hn::Add(sums, hn::Mul(hn::Xor(some, hn::ShiftRight<15>(some)), factors));
    factors = hn::Add(factors, step);
  };
  size_t i = 0;
  for (; i + hn::Lanes(d) <= n; i += hn::Lanes(d)) add(hn::LoadU(d, words + i));
  if (i < n) add(hn::LoadN(d, words + i, n - i));
  return hn::ReduceSum(d, sums);
}

void ListBitsImpl(const uint64_t* words, size_t n, uint64_t flip, uint32_t* indices) {
  const Words d;
  const auto flips = hn::Set(d, flip);
  for (size_t begin = 0; begin < n; begin += 64) {
    const size_t count = std::min<size_t>(64, n - begin);
    uint64_t with_bits = count < 64 ? (uint64_t{1} << count) - 1 : 0;
    for (size_t i = 0; count == 64 && i < 64; i += hn::Lanes(d)) {
      with_bits |= hn::BitsFromMask(d, hn::Ne(hn::LoadU(d, words + begin + i), flips)) << i;
    }
    for (; with_bits != 0; with_bits &= with_bits - 1) {
      const size_t w = begin + hwy::Num0BitsBelowLS1Bit_Nonzero64(with_bits);
      uint64_t bits = words[w] ^ flip;
      uint32_t* const next = indices + hwy::PopCount(bits);
      // Three at a time, even if there are fewer, spares a branch that could not be predicted.
      do {
        HWY_UNROLL(3)
        for (int i = 0; i < 3; ++i, bits &= bits - 1) {
          const size_t bit = hwy::Num0BitsBelowLS1Bit_Nonzero64(bits | uint64_t{1} << 63);
          *indices++ = static_cast<uint32_t>(64 * w + bit);
        }
      } while (bits != 0);
      indices = next;
    }
  }
}

// Highway has no portable form of BMI2's bit gather and scatter, which its AVX2 target includes.
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
HWY_INLINE uint64_t CompactWord(uint64_t word, uint64_t mask) { return _pext_u64(word, mask); }
HWY_INLINE uint64_t SpreadWord(uint64_t word, uint64_t mask) { return _pdep_u64(word, mask); }
#else
HWY_INLINE uint64_t CompactWord(uint64_t word, uint64_t mask) {
  if (mask == ~uint64_t{0}) return word;
  uint64_t out = 0;
  for (int bit = 0; mask != 0; mask &= mask - 1, ++bit) {
    out |= ((word >> std::countr_zero(mask)) & 1) << bit;
  }
  return out;
}
HWY_INLINE uint64_t SpreadWord(uint64_t word, uint64_t mask) {
  if (mask == ~uint64_t{0}) return word;
  uint64_t out = 0;
  for (; mask != 0; mask &= mask - 1, word >>= 1) out |= (word & 1) << std::countr_zero(mask);
  return out;
}
#endif

HWY_INLINE uint64_t WordAt(const char* bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

uint32_t ExtendCrc32cImpl(uint32_t crc, std::string_view bytes) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
  // The instruction takes three cycles, in which it can start on two other stretches.
  if (const size_t third = bytes.size() / 24 * 8; third >= 4096) {
    std::array<uint64_t, 3> states = {~crc, ~0U, ~0U};
    for (size_t i = 0; i < third; i += 8) {
      HWY_UNROLL(3)
      for (size_t s = 0; s < 3; ++s) {
        states[s] = _mm_crc32_u64(states[s], WordAt(bytes.data() + s * third + i));
      }
    }
    const auto of = [&](size_t s) { return absl::crc32c_t{~static_cast<uint32_t>(states[s])}; };
    crc = uint32_t{absl::ConcatCrc32c(absl::ConcatCrc32c(of(0), of(1), third), of(2), third)};
    bytes.remove_prefix(3 * third);
  }
  uint64_t state = ~crc;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    state = _mm_crc32_u64(state, WordAt(bytes.data()));
  }
  crc = ~static_cast<uint32_t>(state);
#endif
  return static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{crc}, bytes));
}

uint64_t PutBitsImpl(const uint64_t* words, size_t n, Masks masks, char* stream,
                     uint64_t position) {
  // Whole words are counted from the byte that the stream ends in.
  char* const out = stream + position / 8;
  uint64_t length = position % 8;
  uint64_t partial = length == 0 ? 0 : static_cast<uint8_t>(*out);
  if (masks.stride == 0 && length == 0 && hwy::PopCount(*masks.first) % 8 == 0) {
    const uint64_t mask = *masks.first;
    const size_t bytes = hwy::PopCount(mask) / 8;
    for (size_t w = 0; w < n; ++w) {
      const uint64_t bits = CompactWord(words[w], mask);
      std::memcpy(out + w * bytes, &bits, sizeof(bits));
    }
    out[n * bytes] = 0;
    return position + 8 * n * bytes;
  }
  for (size_t w = 0; w < n; ++w) {
    const uint64_t mask = masks.first[w * masks.stride];
    const uint64_t bits = CompactWord(words[w], mask);
    const uint64_t used = length % 64;
    const uint64_t word = partial | bits << used;
    std::memcpy(out + length / 64 * 8, &word, sizeof(word));
    const uint64_t count = hwy::PopCount(mask);
    const uint64_t full = 0 - (used + count) / 64;
    partial = (word & ~full) | (bits >> 1 >> (63 - used));
    length += count;
  }
  std::memcpy(out + length / 64 * 8, &partial, sizeof(partial));
  return position / 8 * 8 + length;
}

uint64_t GetBitsImpl(uint64_t* words, size_t n, Masks masks, std::string_view stream,
                     uint64_t position) {
  for (size_t w = 0; w < n; ++w) {
    std::array<char, 16> near = {};
    if (position / 8 + near.size() <= stream.size()) {
      std::memcpy(near.data(), stream.data() + position / 8, near.size());
    } else if (position / 8 < stream.size()) {
      stream.copy(near.data(), near.size(), position / 8);
    }
    const uint64_t used = position % 8;
    const uint64_t mask = masks.first[w * masks.stride];
    words[w] = SpreadWord(WordAt(near.data()) >> used | WordAt(&near[8]) << 1 << (63 - used), mask);
    position += hwy::PopCount(mask);
  }
  return position;
}

}  // namespace
}  // namespace gradwire::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire::kernels {

HWY_EXPORT(CountBitsImpl);
HWY_EXPORT(ExtendCrc32cImpl);
HWY_EXPORT(CountNibblesImpl);
HWY_EXPORT(ListBitsImpl);
HWY_EXPORT(SumOfHashesImpl);
HWY_EXPORT(PutBitsImpl);
HWY_EXPORT(GetBitsImpl);

size_t CountBits(std::span<const uint64_t> words) {
  return HWY_DYNAMIC_DISPATCH(CountBitsImpl)(words.data(), words.size());
}

size_t CountNibbles(std::span<const uint64_t> words, uint64_t flip) {
  return HWY_DYNAMIC_DISPATCH(CountNibblesImpl)(words.data(), words.size(), flip);
}

void ListBits(std::span<const uint64_t> words, uint64_t flip, uint32_t* indices) {
  HWY_DYNAMIC_DISPATCH(ListBitsImpl)(words.data(), words.size(), flip, indices);
}

uint64_t PutBits(std::span<const uint64_t> words, Masks masks, char* stream, uint64_t position) {
  return HWY_DYNAMIC_DISPATCH(PutBitsImpl)(words.data(), words.size(), masks, stream, position);
}

uint64_t GetBits(std::span<uint64_t> words, Masks masks, std::string_view stream,
                 uint64_t position) {
  return HWY_DYNAMIC_DISPATCH(GetBitsImpl)(words.data(), words.size(), masks, stream, position);
}

uint32_t SumOfHashes(const void* words, size_t count) {
  return HWY_DYNAMIC_DISPATCH(SumOfHashesImpl)(static_cast<const uint32_t*>(words), count);
}

uint32_t ExtendCrc32c(uint32_t crc, std::string_view bytes) {
  return HWY_DYNAMIC_DISPATCH(ExtendCrc32cImpl)(crc, bytes);
}

}  // namespace gradwire::kernels
#endif
