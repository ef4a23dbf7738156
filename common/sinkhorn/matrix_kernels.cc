#include "common/sinkhorn/matrix_kernels.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>
#include <vector>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/sinkhorn/matrix_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradwire::sinkhorn::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using Tag = hn::ScalableTag<T>;

// Calls `visit(offset, load, store)` for each vector of a row. `load(p, fill)` and `store(v, p)`
// take the row's start, and leave the memory beyond its end alone.
template <typename T, typename Visit>
HWY_INLINE void ForEachVector(size_t size, Visit visit) {
  const Tag<T> d;
  size_t j = 0;
  const size_t lanes = hn::Lanes(d);  // On Arm, GCC unrolls no loop whose condition has a call.
  HWY_UNROLL(2)
  for (; j + lanes <= size; j += lanes) {
    visit([&](const T* row, T /*fill*/) HWY_ATTR { return hn::LoadU(d, row + j); },
          [&](hn::Vec<Tag<T>> v, T* row) HWY_ATTR { hn::StoreU(v, d, row + j); });
  }
  if (j == size) return;
  visit([&](const T* row, T fill)
            HWY_ATTR { return hn::LoadNOr(hn::Set(d, fill), d, row + j, size - j); },
        [&](hn::Vec<Tag<T>> v, T* row) HWY_ATTR { hn::StoreN(v, d, row + j, size - j); });
}

template <typename T>
HWY_INLINE T Dot(size_t size, const T* a, const T* b) {
  auto sum = hn::Zero(Tag<T>());
  ForEachVector<T>(size, [&](auto load, auto /*store*/)
                             HWY_ATTR { sum = hn::MulAdd(load(a, 0), load(b, 0), sum); });
  return hn::ReduceSum(Tag<T>(), sum);
}

// exp(x) for x from -80 to 0. In that range float32 needs none of the special cases that take half
// of the time of Highway's. The series is cut where its error is one part in 2^23.
template <typename V>
HWY_INLINE V ExpOfNegative(V x) {
  const hn::DFromV<V> d;
  if constexpr (std::is_same_v<hn::TFromV<V>, double>) {
    return hn::Exp(d, x);
  } else {
    const hn::RebindToSigned<hn::DFromV<V>> di;
    // Adding this leaves the nearest integer in the low bits.
    const V rounder = hn::Set(d, 0x1.8p23F);
    const V biased = hn::MulAdd(x, hn::Set(d, std::numbers::log2e_v<float>), rounder);
    const V twos = hn::Sub(biased, rounder);
    constexpr float kLn2High = 0x1.62ep-1F;
    constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
    const V r =
        hn::NegMulAdd(twos, hn::Set(d, kLn2Low), hn::NegMulAdd(twos, hn::Set(d, kLn2High), x));
    const auto term = [&](V sum, float c) HWY_ATTR { return hn::MulAdd(sum, r, hn::Set(d, c)); };
    const V high = term(term(term(hn::Set(d, 1.0F / 720), 1.0F / 120), 1.0F / 24), 1.0F / 6);
    const V series = term(term(term(high, 0.5F), 1), 1);
    return hn::BitCast(
        d, hn::Add(hn::BitCast(di, series), hn::ShiftLeft<23>(hn::BitCast(di, biased))));
  }
}

// Rows are taken this many at a time, so that one row's reduction overlaps with the next's loads.
constexpr size_t kRowsTogether = 8;

template <typename T>
T ExponentiateImpl(Extents extents, const T* logits, const T* shift, T* kernel, T* peaks) {
  constexpr T kMasked = -std::numeric_limits<T>::infinity();
  const Tag<T> d;
  const hn::RebindToSigned<Tag<T>> di;
  // Well above the subnormal numbers, which are slow, even after any scaling that RankRows allows.
  const auto negligible = hn::Set(d, std::is_same_v<T, float> ? -60 : -450);
  const auto [rows, columns] = extents;
  auto largest = hn::Zero(di);
  for (size_t begin = 0; begin < rows; begin += kRowsTogether) {
    const size_t end = std::min(rows, begin + kRowsTogether);
    for (size_t i = begin; i < end; ++i) {
      auto peak = hn::Set(d, kMasked);
      ForEachVector<T>(columns, [&](auto load, auto /*store*/) HWY_ATTR {
        const auto x = load(logits + i * columns, kMasked);
        const auto magnitude = hn::IfThenZeroElse(hn::Eq(x, hn::Set(d, kMasked)), hn::Abs(x));
        largest = hn::Max(largest, hn::BitCast(di, magnitude));
        peak = hn::Max(peak, hn::Sub(x, load(shift, 0)));
      });
      peaks[i] = hn::ReduceMax(d, peak);
    }
    for (size_t i = begin; i < end; ++i) {
      const auto peak = hn::Set(d, peaks[i]);
      ForEachVector<T>(columns, [&](auto load, auto store) HWY_ATTR {
        const auto x = hn::Sub(hn::Sub(load(logits + i * columns, kMasked), load(shift, 0)), peak);
        const auto matters = hn::Gt(x, negligible);
        store(hn::IfThenElseZero(matters, ExpOfNegative(hn::Max(x, negligible))),
              kernel + i * columns);
      });
    }
  }
  return hwy::BitCastScalar<T>(hn::ReduceMax(di, largest));
}

// Finds the sums of `kRows` scaled rows, and adds the rows, each divided by its sum, to `block`.
template <size_t kRows, typename T>
HWY_INLINE void SweepRows(size_t columns, const T* rows, const T* scale, T* sums, T* block) {
  const Tag<T> d;
  T inverses[kRows];
  for (size_t i = 0; i < kRows; ++i) sums[i] = Dot(columns, rows + i * columns, scale);
  for (size_t i = 0; i < kRows; ++i) inverses[i] = 1 / sums[i];
  ForEachVector<T>(columns, [&](auto load, auto store) HWY_ATTR {
    auto sum = hn::Zero(d);
    HWY_UNROLL(8)
    for (size_t i = 0; i < kRows; ++i) {
      sum = hn::MulAdd(load(rows + i * columns, 0), hn::Set(d, inverses[i]), sum);
    }
    store(hn::Add(sum, load(block, 0)), block);
  });
}

template <typename T>
void SweepImpl(Extents extents, const T* kernel, const T* scale, T* sums, double* masses) {
  // Sums of this many rows lose little in float32, and are then added up in float64.
  constexpr size_t kRowsInBlock = 32 * kRowsTogether;
  const auto [rows, columns] = extents;
  std::vector<T> block(columns);
  for (size_t begin = 0; begin < rows; begin += kRowsTogether) {
    const size_t count = std::min(kRowsTogether, rows - begin);
    if (count == kRowsTogether) {
      SweepRows<kRowsTogether>(columns, kernel + begin * columns, scale, sums + begin,
                               block.data());
    } else {
      for (size_t i = begin; i < rows; ++i) {
        SweepRows<1>(columns, kernel + i * columns, scale, sums + i, block.data());
      }
    }
    if ((begin + count) % kRowsInBlock != 0 && begin + count < rows) continue;
    for (size_t j = 0; j < columns; ++j) masses[j] += std::exchange(block[j], 0);
  }
}

template <typename T>
void SubtractTermsImpl(Extents extents, const T* logits, const T* column_terms, const T* peaks,
                       const T* sums, T constant, T* out) {
  const Tag<T> d;
  const auto [rows, columns] = extents;
  std::vector<T> logs(rows);
  ForEachVector<T>(rows, [&](auto load, auto store) HWY_ATTR {
    store(hn::Add(hn::Log(d, load(sums, 1)), hn::Set(d, constant)), logs.data());
  });
  for (size_t i = 0; i < rows; ++i) {
    const auto peak = hn::Set(d, peaks[i]);
    const auto rest = hn::Set(d, logs[i]);
    ForEachVector<T>(columns, [&](auto load, auto store) HWY_ATTR {
      const auto x = hn::Sub(load(logits + i * columns, 0), load(column_terms, 0));
      store(hn::Sub(hn::Sub(x, peak), rest), out + i * columns);
    });
  }
}

void AddCovarianceProductImpl(Extents extents, const double* shares, const double* x, double* out) {
  const auto [rows, columns] = extents;
  for (size_t i = 0; i < rows; ++i) {
    const double* row = shares + i * columns;
    const auto mean = hn::Set(Tag<double>(), Dot(columns, row, x));
    ForEachVector<double>(columns, [&](auto load, auto store) HWY_ATTR {
      store(hn::MulAdd(load(row, 0), hn::Sub(load(x, 0), mean), load(out, 0)), out);
    });
  }
}

}  // namespace
}  // namespace gradwire::sinkhorn::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire::sinkhorn {

template <typename T>
T Exponentiate(Extents extents, const T* logits, const T* shift, T* kernel, T* peaks) {
  HWY_EXPORT_T(Table, ExponentiateImpl<T>);
  return HWY_DYNAMIC_DISPATCH_T(Table)(extents, logits, shift, kernel, peaks);
}

template <typename T>
void Sweep(Extents extents, const T* kernel, const T* scale, T* sums, double* masses) {
  HWY_EXPORT_T(Table, SweepImpl<T>);
  HWY_DYNAMIC_DISPATCH_T(Table)(extents, kernel, scale, sums, masses);
}

template <typename T>
void SubtractTerms(Extents extents, const T* logits, const T* column_terms, const T* peaks,
                   const T* sums, T constant, T* out) {
  HWY_EXPORT_T(Table, SubtractTermsImpl<T>);
  HWY_DYNAMIC_DISPATCH_T(Table)(extents, logits, column_terms, peaks, sums, constant, out);
}

HWY_EXPORT(AddCovarianceProductImpl);

void AddCovarianceProduct(Extents extents, const double* shares, const double* x, double* out) {
  HWY_DYNAMIC_DISPATCH(AddCovarianceProductImpl)(extents, shares, x, out);
}

template float Exponentiate(Extents, const float*, const float*, float*, float*);
template double Exponentiate(Extents, const double*, const double*, double*, double*);
template void Sweep(Extents, const float*, const float*, float*, double*);
template void Sweep(Extents, const double*, const double*, double*, double*);
template void SubtractTerms(Extents, const float*, const float*, const float*, const float*, float,
                            float*);
template void SubtractTerms(Extents, const double*, const double*, const double*, const double*,
                            double, double*);

}  // namespace gradwire::sinkhorn
#endif
