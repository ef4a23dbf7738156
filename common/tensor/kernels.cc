#include "common/tensor/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "absl/crc/crc32c.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/tensor/kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/cache_control.h"
#include "hwy/contrib/sort/vqsort.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradwire::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kCollectSlack>;
using Ints = hn::RebindToSigned<Floats>;
using Words = hn::CappedTag<uint64_t, 8>;

// Asking for memory this many floats ahead crosses the page boundaries at which the hardware's
// own prefetcher stops.
constexpr size_t kPrefetchDistance = 1024;

template <typename T>
HWY_INLINE void PrefetchAhead(const T* x, size_t distance = kPrefetchDistance) {
  // The address may lie beyond the array, which a prefetch allows and pointer arithmetic does not.
  hwy::Prefetch(std::bit_cast<const T*>(std::bit_cast<uintptr_t>(x) + distance * sizeof(T)));
}

// Calls `visit(begin)` for each whole run of 64 entries, in no fixed order. One core reads memory
// faster from several places at once.
template <typename Visit>
HWY_INLINE void ForEachRun(const float* x, size_t n, Visit visit) {
  constexpr size_t kPlaces = 4;
  // Places that are a multiple of a page apart would compete for the same lines of the cache.
  const size_t runs = n > 8 * 2048 ? (n / 64 / kPlaces - 1) | 1 : 0;
  for (size_t run = 0; run < runs; ++run) {
    for (size_t place = 0; place < kPlaces; ++place) {
      const size_t begin = 64 * (place * runs + run);
      HWY_UNROLL(4)
      for (size_t line = 0; line < 64; line += 16) PrefetchAhead(x + begin + line, 256);
      visit(begin);
    }
  }
  for (size_t begin = 64 * kPlaces * runs; begin + 64 <= n; begin += 64) visit(begin);
}

HWY_INLINE hn::Vec<Ints> Magnitudes(hn::Vec<Floats> x) {
  return hn::And(hn::BitCast(Ints(), x), hn::Set(Ints(), 0x7fffffff));
}

HWY_INLINE hn::Mask<Floats> BitsToMask(uint64_t bits) {
  return hn::LoadMaskBits(Floats(), reinterpret_cast<const uint8_t*>(&bits));
}

int64_t ActiveTargetImpl() { return HWY_TARGET; }

uint32_t PeakBitsImpl(const float* x, size_t n) {
  const Floats d;
  const size_t lanes = hn::Lanes(d);
  auto peak = hn::Zero(Ints());
  ForEachRun(x, n, [&](size_t begin) HWY_ATTR {
    HWY_UNROLL(8)
    for (size_t i = 0; i < 64; i += lanes) {
      peak = hn::Max(peak, Magnitudes(hn::LoadU(d, x + begin + i)));
    }
  });
  size_t i = n / 64 * 64;
  for (; i + lanes <= n; i += lanes) peak = hn::Max(peak, Magnitudes(hn::LoadU(d, x + i)));
  if (i < n) peak = hn::Max(peak, Magnitudes(hn::LoadN(d, x + i, n - i)));
  return static_cast<uint32_t>(hn::ReduceMax(Ints(), peak));
}

double SumOfSquaresImpl(const float* x, size_t n) {
  const hn::ScalableTag<double> d;
  double total = 0;
  size_t i = 0;
  auto sum = hn::Zero(d);
  for (; i + hn::Lanes(d) <= n; i += hn::Lanes(d)) {
    const auto wide = hn::PromoteTo(d, hn::LoadU(hn::Rebind<float, decltype(d)>(), x + i));
    sum = hn::MulAdd(wide, wide, sum);
  }
  for (; i < n; ++i) total += static_cast<double>(x[i]) * x[i];
  return total + hn::ReduceSum(d, sum);
}

// `next(i, count)` gives entries i to i + count, and zeros in any further lanes.
template <typename Next>
HWY_INLINE size_t CollectFrom(size_t n, uint32_t threshold, uint32_t* indices, Next next) {
  const Ints di;
  const size_t lanes = hn::Lanes(di);
  const auto below = hn::Set(di, static_cast<int32_t>(threshold - 1));
  const auto step = hn::Set(di, static_cast<int32_t>(lanes));
  auto* out = reinterpret_cast<int32_t*>(indices);
  auto index = hn::Iota(di, 0);
  size_t found = 0;
  size_t i = 0;
  for (; i + lanes <= n; i += lanes, index = hn::Add(index, step)) {
    found += hn::CompressStore(index, hn::Gt(Magnitudes(next(i, lanes)), below), di, out + found);
  }
  if (i < n) {
    found += hn::CompressStore(index, hn::Gt(Magnitudes(next(i, n - i)), below), di, out + found);
  }
  return found;
}

size_t CollectImpl(const float* x, size_t n, uint32_t threshold, uint32_t* indices) {
  return CollectFrom(n, threshold, indices, [x](size_t i, size_t count) HWY_ATTR {
    const Floats d;
    PrefetchAhead(x + i);
    return count == hn::Lanes(d) ? hn::LoadU(d, x + i) : hn::LoadN(d, x + i, count);
  });
}

size_t AddAndCollectImpl(float* sum, Addend x, size_t n, uint32_t threshold, uint32_t* indices) {
  return CollectFrom(n, threshold, indices, [sum, x](size_t i, size_t count) HWY_ATTR {
    const Floats d;
    const auto load = [&](const float* from) HWY_ATTR {
      PrefetchAhead(from + i, kPrefetchDistance / 2);
      return count == hn::Lanes(d) ? hn::LoadU(d, from + i) : hn::LoadN(d, from + i, count);
    };
    const auto store = [&](hn::Vec<Floats> v, float* to) HWY_ATTR {
      count == hn::Lanes(d) ? hn::StoreU(v, d, to + i) : hn::StoreN(v, d, to + i, count);
    };
    auto entries = load(x.values);
    if (x.base != nullptr) {
      const auto base = load(x.base);
      entries = hn::Sub(entries, base);
      if (x.rewound != nullptr) store(base, x.rewound);
    }
    const auto total = hn::Add(load(sum), hn::Mul(hn::Set(d, x.scale), entries));
    store(total, sum);
    return total;
  });
}

void SubtractImpl(const float* a, const float* b, float* out, size_t n) {
  const Floats d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= n; i += hn::Lanes(d)) {
    PrefetchAhead(a + i);
    PrefetchAhead(b + i);
    hn::StoreU(hn::Sub(hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, out + i);
  }
  for (; i < n; ++i) out[i] = a[i] - b[i];
}

void DecayAndAddImpl(float* sum, float decay, const float* x, size_t n) {
  const Floats d;
  const auto factor = hn::Set(d, decay);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= n; i += hn::Lanes(d)) {
    hn::StoreU(hn::Add(hn::Mul(factor, hn::LoadU(d, sum + i)), hn::LoadU(d, x + i)), d, sum + i);
  }
  for (; i < n; ++i) sum[i] = decay * sum[i] + x[i];
}

uint32_t PackSignsImpl(const float* x, size_t n, uint64_t* nonzero, uint64_t* negative) {
  const Floats d;
  const Ints di;
  auto peak = hn::Zero(di);
  const auto pack = [&](const float* run, size_t word) HWY_ATTR {
    uint64_t zero = 0;
    uint64_t sign = 0;
    HWY_UNROLL(8)
    for (size_t i = 0; i < 64; i += hn::Lanes(d)) {
      const auto v = hn::LoadU(d, run + i);
      peak = hn::Max(peak, Magnitudes(v));
      zero |= hn::BitsFromMask(di, hn::Eq(Magnitudes(v), hn::Zero(di))) << i;
      sign |= hn::BitsFromMask(di, hn::IsNegative(hn::BitCast(di, v))) << i;
    }
    PrefetchAhead(nonzero + word, 16);
    PrefetchAhead(negative + word, 16);
    nonzero[word] = ~zero;
    negative[word] = sign & ~zero;
  };
  ForEachRun(x, n, [&](size_t begin) HWY_ATTR { pack(x + begin, begin / 64); });
  if (n % 64 != 0) {
    std::array<float, 64> last = {};
    std::copy_n(x + n / 64 * 64, n % 64, last.begin());
    pack(last.data(), n / 64);
  }
  return static_cast<uint32_t>(hn::ReduceMax(di, peak));
}

void AddSignsImpl(float* sum, size_t n, float scale, const uint64_t* nonzero,
                  const uint64_t* negative) {
  const Floats d;
  const size_t lanes = hn::Lanes(d);
  const uint64_t lane_bits = (uint64_t{1} << lanes) - 1;
  const auto plus = hn::Set(d, scale);
  const auto minus = hn::Set(d, -scale);
  size_t i = 0;
  for (; i + lanes <= n; i += lanes) {
    const auto any = BitsToMask((nonzero[i / 64] >> (i % 64)) & lane_bits);
    const auto sign = BitsToMask((negative[i / 64] >> (i % 64)) & lane_bits);
    const auto before = hn::LoadU(d, sum + i);
    const auto after = hn::Add(before, hn::IfThenElse(sign, minus, plus));
    hn::StoreU(hn::IfThenElse(any, after, before), d, sum + i);
  }
  for (; i < n; ++i) {
    if ((nonzero[i / 64] >> (i % 64)) & 1) {
      sum[i] += ((negative[i / 64] >> (i % 64)) & 1) ? -scale : scale;
    }
  }
}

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

HWY_EXPORT(ActiveTargetImpl);
HWY_EXPORT(PeakBitsImpl);
HWY_EXPORT(SumOfSquaresImpl);
HWY_EXPORT(CollectImpl);
HWY_EXPORT(AddAndCollectImpl);
HWY_EXPORT(SubtractImpl);
HWY_EXPORT(DecayAndAddImpl);
HWY_EXPORT(PackSignsImpl);
HWY_EXPORT(AddSignsImpl);
HWY_EXPORT(CountBitsImpl);
HWY_EXPORT(ExtendCrc32cImpl);
HWY_EXPORT(CountNibblesImpl);
HWY_EXPORT(ListBitsImpl);
HWY_EXPORT(PutBitsImpl);
HWY_EXPORT(GetBitsImpl);

int64_t ActiveTarget() { return HWY_DYNAMIC_DISPATCH(ActiveTargetImpl)(); }

uint32_t PeakBits(std::span<const float> x) {
  return HWY_DYNAMIC_DISPATCH(PeakBitsImpl)(x.data(), x.size());
}

double SumOfSquares(std::span<const float> x) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquaresImpl)(x.data(), x.size());
}

double SumOfSquares(std::span<const double> x) {
  return std::transform_reduce(x.begin(), x.end(), x.begin(), 0.0);
}

size_t Collect(std::span<const float> x, uint32_t threshold, uint32_t* indices) {
  return HWY_DYNAMIC_DISPATCH(CollectImpl)(x.data(), x.size(), threshold, indices);
}

size_t AddAndCollect(std::span<float> sum, const Addend& x, uint32_t threshold, uint32_t* indices) {
  return HWY_DYNAMIC_DISPATCH(AddAndCollectImpl)(sum.data(), x, sum.size(), threshold, indices);
}

void Subtract(const float* a, const float* b, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(SubtractImpl)(a, b, out.data(), out.size());
}

void DecayAndAdd(std::span<float> sum, float decay, const float* x) {
  HWY_DYNAMIC_DISPATCH(DecayAndAddImpl)(sum.data(), decay, x, sum.size());
}

uint32_t PackSigns(std::span<const float> x, uint64_t* nonzero, uint64_t* negative) {
  return HWY_DYNAMIC_DISPATCH(PackSignsImpl)(x.data(), x.size(), nonzero, negative);
}

void AddSigns(std::span<float> sum, float scale, const uint64_t* nonzero,
              const uint64_t* negative) {
  HWY_DYNAMIC_DISPATCH(AddSignsImpl)(sum.data(), sum.size(), scale, nonzero, negative);
}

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

uint32_t ExtendCrc32c(uint32_t crc, std::string_view bytes) {
  return HWY_DYNAMIC_DISPATCH(ExtendCrc32cImpl)(crc, bytes);
}

uint32_t KthLargest(std::span<uint32_t> keys, size_t k) {
  hwy::VQSelect(keys.data(), keys.size(), k - 1, hwy::SortDescending());
  return keys[k - 1];
}

}  // namespace gradwire::kernels
#endif
