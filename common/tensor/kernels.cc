#include "common/tensor/kernels.h"

#include <algorithm>
#include <array>
#include <numeric>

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

template <typename T>
HWY_INLINE void PrefetchAhead(const T* x, size_t distance = kPrefetchDistance) {
  // The address may lie beyond the array, which a prefetch allows and pointer arithmetic does not.
  hwy::Prefetch(std::bit_cast<const T*>(std::bit_cast<uintptr_t>(x) + distance * sizeof(T)));
}

// For a pass that must go in order. Called for each line of the cache, it asks for the lines of the
// next eight pages, a line of each page in turn. One core reads memory faster from several places.
HWY_INLINE void PrefetchAcrossPages(const float* x) {
  constexpr uintptr_t kLine = 64, kPage = 4096, kPages = 8;
  const auto address = std::bit_cast<uintptr_t>(x);
  const uintptr_t turn = address % (kPages * kPage) / kLine;
  const uintptr_t next_pages = (address | (kPages * kPage - 1)) + 1;
  hwy::Prefetch(
      std::bit_cast<const float*>(next_pages + turn % kPages * kPage + turn / kPages * kLine));
}

// Calls `visit(begin)` for each whole run of 64 entries, in no fixed order.
template <typename Visit>
HWY_INLINE void ForEachRun(const float* x, size_t n, Visit visit) {
  constexpr size_t kPlaces = 8;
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
    PrefetchAcrossPages(x + i);
    return count == hn::Lanes(d) ? hn::LoadU(d, x + i) : hn::LoadN(d, x + i, count);
  });
}

size_t AddAndCollectImpl(float* sum, Addend x, size_t n, uint32_t threshold, uint32_t* indices) {
  return CollectFrom(n, threshold, indices, [sum, x](size_t i, size_t count) HWY_ATTR {
    const Floats d;
    const auto load = [&](const float* from) HWY_ATTR {
      PrefetchAcrossPages(from + i);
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

void SortAscending(std::span<uint64_t> keys) {
  hwy::VQSort(keys.data(), keys.size(), hwy::SortAscending());
}

uint32_t KthLargest(std::span<uint32_t> keys, size_t k) {
  hwy::VQSelect(keys.data(), keys.size(), k - 1, hwy::SortDescending());
  return keys[k - 1];
}

}  // namespace gradwire::kernels
#endif
