#include "common/tensor/kernels.h"

#include <algorithm>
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

// Asking for memory this many floats ahead crosses the page boundaries at which the hardware's
// own prefetcher stops.
constexpr size_t kPrefetchDistance = 1024;

HWY_INLINE void PrefetchAhead(const float* x) {
  // The address may lie beyond the array, which a prefetch allows and pointer arithmetic does not.
  hwy::Prefetch(
      std::bit_cast<const float*>(std::bit_cast<uintptr_t>(x) + kPrefetchDistance * sizeof(float)));
}

HWY_INLINE hn::Vec<Ints> Magnitudes(hn::Vec<Floats> x) {
  return hn::And(hn::BitCast(Ints(), x), hn::Set(Ints(), 0x7fffffff));
}

HWY_INLINE uint64_t MaskToBits(hn::Mask<Ints> mask) {
  uint64_t bits = 0;
  hn::StoreMaskBits(Ints(), mask, reinterpret_cast<uint8_t*>(&bits));
  return bits;
}

HWY_INLINE hn::Mask<Floats> BitsToMask(uint64_t bits) {
  return hn::LoadMaskBits(Floats(), reinterpret_cast<const uint8_t*>(&bits));
}

int64_t ActiveTargetImpl() { return HWY_TARGET; }

uint32_t PeakBitsImpl(const float* x, size_t n) {
  const Floats d;
  const size_t lanes = hn::Lanes(d);
  auto peak = hn::Zero(Ints());
  size_t i = 0;
  for (; i + lanes <= n; i += lanes) {
    PrefetchAhead(x + i);
    peak = hn::Max(peak, Magnitudes(hn::LoadU(d, x + i)));
  }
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

size_t AddAndCollectImpl(float* sum, const float* x, size_t n, uint32_t threshold,
                         uint32_t* indices) {
  return CollectFrom(n, threshold, indices, [sum, x](size_t i, size_t count) HWY_ATTR {
    const Floats d;
    if (count == hn::Lanes(d)) {
      PrefetchAhead(sum + i);
      PrefetchAhead(x + i);
      const auto total = hn::Add(hn::LoadU(d, sum + i), hn::LoadU(d, x + i));
      hn::StoreU(total, d, sum + i);
      return total;
    }
    const auto total = hn::Add(hn::LoadN(d, sum + i, count), hn::LoadN(d, x + i, count));
    hn::StoreN(total, d, sum + i, count);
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
  const auto pack_word = [&](size_t begin, size_t count) HWY_ATTR {
    uint64_t any = 0;
    uint64_t sign = 0;
    HWY_UNROLL(4)
    for (size_t i = 0; i < count; i += hn::Lanes(d)) {
      PrefetchAhead(x + begin + i);
      const auto v =
          count == 64 ? hn::LoadU(d, x + begin + i) : hn::LoadN(d, x + begin + i, count - i);
      peak = hn::Max(peak, Magnitudes(v));
      any |= MaskToBits(hn::Gt(Magnitudes(v), hn::Zero(di))) << i;
      sign |= MaskToBits(hn::Lt(hn::BitCast(di, v), hn::Zero(di))) << i;
    }
    nonzero[begin / 64] = any;
    negative[begin / 64] = sign & any;
  };
  size_t begin = 0;
  for (; begin + 64 <= n; begin += 64) pack_word(begin, 64);
  if (begin < n) pack_word(begin, n - begin);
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

size_t CountBitsImpl(const uint64_t* words, size_t n) {
  size_t count = 0;
  for (size_t i = 0; i < n; ++i) count += hwy::PopCount(words[i]);
  return count;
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

uint32_t ExtendCrc32cImpl(uint32_t crc, std::string_view bytes) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
  uint64_t state = ~crc;
  for (uint64_t word = 0; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
    hwy::CopyBytes<sizeof(word)>(bytes.data(), &word);
    state = _mm_crc32_u64(state, word);
  }
  crc = ~static_cast<uint32_t>(state);
#endif
  return static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{crc}, bytes));
}

void CompactBitsImpl(uint64_t* words, size_t n, const uint64_t* masks) {
  for (size_t i = 0; i < n; ++i) words[i] = CompactWord(words[i], masks[i]);
}

void SpreadBitsImpl(uint64_t* words, size_t n, const uint64_t* masks) {
  for (size_t i = 0; i < n; ++i) words[i] = SpreadWord(words[i], masks[i]);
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
HWY_EXPORT(CompactBitsImpl);
HWY_EXPORT(SpreadBitsImpl);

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

size_t AddAndCollect(std::span<float> sum, const float* x, uint32_t threshold, uint32_t* indices) {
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

void CompactBits(std::span<uint64_t> words, const uint64_t* masks) {
  HWY_DYNAMIC_DISPATCH(CompactBitsImpl)(words.data(), words.size(), masks);
}

void SpreadBits(std::span<uint64_t> words, const uint64_t* masks) {
  HWY_DYNAMIC_DISPATCH(SpreadBitsImpl)(words.data(), words.size(), masks);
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
