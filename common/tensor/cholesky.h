// Small symmetric positive definite systems, row-major.
#pragma once

#include <cmath>
#include <span>

namespace gradwire {

// Overwrites the lower triangle with L, where matrix = L L^T. False if it is not positive definite.
inline bool FactorCholesky(std::span<double> matrix, size_t size) {
  for (size_t i = 0; i < size; ++i) {
    for (size_t j = 0; j <= i; ++j) {
      double rest = matrix[i * size + j];
      for (size_t k = 0; k < j; ++k) rest -= matrix[i * size + k] * matrix[j * size + k];
      if (i == j && !(rest > 0)) return false;
      matrix[i * size + j] = i == j ? std::sqrt(rest) : rest / matrix[j * size + j];
    }
  }
  return true;
}

// Replaces `x` with the solution of L L^T y = x.
inline void SolveCholesky(std::span<const double> factor, std::span<double> x) {
  const size_t size = x.size();
  for (size_t i = 0; i < size; ++i) {
    for (size_t k = 0; k < i; ++k) x[i] -= factor[i * size + k] * x[k];
    x[i] /= factor[i * size + i];
  }
  for (size_t i = size; i-- > 0;) {
    for (size_t k = i + 1; k < size; ++k) x[i] -= factor[k * size + i] * x[k];
    x[i] /= factor[i * size + i];
  }
}

}  // namespace gradwire
