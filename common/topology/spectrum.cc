#include <algorithm>
#include <cmath>

#include "common/tensor/cholesky.h"
#include "gradwire/tensor.h"
#include "gradwire/topology.h"

namespace gradwire::topology {
namespace {

std::vector<double> Squared(const std::vector<double>& matrix, size_t size) {
  std::vector<double> square(matrix.size());
  for (size_t i = 0; i < size; ++i) {
    for (size_t k = 0; k < size; ++k) {
      const double factor = matrix[i * size + k];
      // Smaller ones change nothing, and would soon be subnormal, which is slow.
      if (std::fabs(factor) < 1e-100) continue;
      for (size_t j = 0; j < size; ++j) square[i * size + j] += factor * matrix[k * size + j];
    }
  }
  return square;
}

}  // namespace

// Subtracting 1/size from every weight turns the eigenvalue 1 into 0 and keeps the others. The
// largest magnitude left is the limit of |A^n|^(1/n), for real and complex eigenvalues alike, and
// repeated squaring reaches n = 2^44.
double Graph::SpectralGap() const {
  std::vector<double> power = weights_;
  for (double& weight : power) weight -= 1.0 / size_;
  double log_radius = 0;
  for (int doublings = 0; doublings <= 44; ++doublings) {
    const double norm = Peak(View(power));
    if (norm < 1e-15) return 1;
    log_radius += std::ldexp(std::log(norm), -doublings);
    for (double& entry : power) entry /= norm;
    power = Squared(power, static_cast<size_t>(size_));
  }
  return std::max(0.0, -std::expm1(log_radius));
}

bool Graph::EigenvaluesExceed(double bound) const {
  // The margin keeps an eigenvalue that equals the bound, as on even rings, on the safe side.
  std::vector<double> shifted = weights_;
  for (int i = 0; i < size_; ++i) shifted[i * size_ + i] -= bound + 1e-9;
  return FactorCholesky(shifted, static_cast<size_t>(size_));
}

}  // namespace gradwire::topology
