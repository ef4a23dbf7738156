// Sinkhorn's passes over a matrix of tokens by experts, dispatched at run time to the best
// instruction set. T is float or double. Unlike the codec's kernels, their rounding depends on it.
#pragma once

#include <cstddef>

namespace gradwire::sinkhorn {

struct Extents {
  size_t rows;
  size_t columns;
};

// With x = logits - shift: peaks[i] is the largest x of row i, and kernel = exp(x - peak), where
// values too small to matter are 0. `kernel` may be `logits`. Returns the largest magnitude of any
// logit but -infinity, which is NaN or infinite if a logit is NaN or +infinity.
template <typename T>
T Exponentiate(Extents extents, const T* logits, const T* shift, T* kernel, T* peaks);

// sums[i] = sum over j of kernel[i, j] * scale[j], and masses[j] += sum over i of
// kernel[i, j] / sums[i].
template <typename T>
void Sweep(Extents extents, const T* kernel, const T* scale, T* sums, double* masses);

// out = logits - column_terms[j] - (peaks[i] + ln sums[i] + constant).
template <typename T>
void SubtractTerms(Extents extents, const T* logits, const T* column_terms, const T* peaks,
                   const T* sums, T constant, T* out);

// out[j] += sum over i of shares[i, j] * (x[j] - sum over k of shares[i, k] * x[k]).
void AddCovarianceProduct(Extents extents, const double* shares, const double* x, double* out);

}  // namespace gradwire::sinkhorn
