#include "common/sinkhorn/rank_rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::sinkhorn {
namespace {

template <typename T>
constexpr bool kIsSingle = std::is_same_v<T, float>;
template <typename T>
constexpr DType kDTypeOf = kIsSingle<T> ? DType::kFloat32 : DType::kFloat64;

// Beyond this magnitude, float32 holds a difference of logits less exactly than 4e-6.
constexpr double kMaxSingleLogit = 32;
// How far u may move from the kernel's shift before entries that were dropped could matter.
template <typename T>
constexpr double kMaxDrift = kIsSingle<T> ? 8 : 80;
// Dropped entries could be most of a mass below this.
template <typename T>
constexpr double kLeastTrustedLogMass = kIsSingle<T> ? -16 : -200;

}  // namespace

RankRows::RankRows(TensorView logits, size_t experts, float* scratch)
    : logits_(logits), extents_{logits.size / experts, experts} {
  if (scratch != nullptr) {
    Use(scratch);
  } else {
    Use<double>(nullptr);
  }
}

template <typename T>
void RankRows::Use(T* scratch) {
  auto& matrices = matrices_.emplace<Matrices<T>>();
  if (scratch == nullptr) matrices.own_kernel = std::make_unique_for_overwrite<T[]>(logits_.size);
  matrices.kernel = scratch != nullptr ? scratch : matrices.own_kernel.get();
  matrices.peaks.resize(extents_.rows);
  matrices.sums.resize(extents_.rows);
  const bool aligned = std::bit_cast<uintptr_t>(logits_.data) % alignof(T) == 0;
  if (kIsSingle<T> && logits_.dtype == DType::kFloat32 && aligned) {
    matrices.logits = static_cast<const T*>(logits_.data);
    return;
  }
  matrices.own_logits = std::make_unique_for_overwrite<T[]>(logits_.size);
  const std::span copy(matrices.own_logits.get(), logits_.size);
  Convert(logits_, MutableView(copy));
  std::ranges::replace_if(copy, [](T x) { return x < -kMaxLogit; }, -INFINITY);
  matrices.logits = copy.data();
}

template <typename T>
absl::StatusOr<bool> RankRows::MakeKernel(Matrices<T>& matrices) {
  if (kIsSingle<T> && Peak(View(u_)) > kMaxSingleLogit) return false;
  matrices.shift.assign(u_.begin(), u_.end());
  const double largest = Exponentiate(extents_, matrices.logits, matrices.shift.data(),
                                      matrices.kernel, matrices.peaks.data());
  if (std::isnan(largest)) return Invalid("the logits hold a NaN");
  if (largest > kMaxLogit) return Invalid("a logit is +infinity, or above ", kMaxLogit);
  return !kIsSingle<T> || largest <= kMaxSingleLogit;
}

template <typename T>
double RankRows::ExactLogMass(const Matrices<T>& matrices, size_t expert,
                              std::span<const double> row_logs) const {
  const auto log_share = [&](size_t i) {
    return matrices.logits[i * extents_.columns + expert] - u_[expert] - row_logs[i];
  };
  double peak = -INFINITY;
  for (size_t i = 0; i < extents_.rows; ++i) peak = std::max(peak, log_share(i));
  if (std::isinf(peak)) return peak;
  double sum = 0;
  for (size_t i = 0; i < extents_.rows; ++i) sum += std::exp(log_share(i) - peak);
  return peak + std::log(sum);
}

template <typename T>
absl::StatusOr<bool> RankRows::Measure(Matrices<T>& matrices, std::span<double> log_masses) {
  const auto near = [](double u, T shift) { return std::fabs(u - shift) <= kMaxDrift<T>; };
  if (!std::ranges::equal(u_, matrices.shift, near)) {
    ABSL_ASSIGN_OR_RETURN(const bool exact_enough, MakeKernel(matrices));
    if (!exact_enough) return false;
  }
  std::vector<T> scale(extents_.columns);
  for (size_t j = 0; j < scale.size(); ++j) {
    scale[j] = static_cast<T>(std::exp(matrices.shift[j] - u_[j]));
  }
  std::ranges::fill(log_masses, 0.0);
  Sweep(extents_, matrices.kernel, scale.data(), matrices.sums.data(), log_masses.data());
  std::vector<double> row_logs;
  for (size_t j = 0; j < scale.size(); ++j) {
    log_masses[j] = std::log(log_masses[j] * scale[j]);
    if (log_masses[j] >= kLeastTrustedLogMass<T>) continue;
    for (size_t i = row_logs.size(); i < extents_.rows; ++i) {
      row_logs.push_back(matrices.peaks[i] + std::log(static_cast<double>(matrices.sums[i])));
    }
    log_masses[j] = ExactLogMass(matrices, j, row_logs);
  }
  return true;
}

absl::Status RankRows::LogMasses(std::span<const double> u, std::span<double> log_masses) {
  u_.assign(u.begin(), u.end());
  if (auto* single = std::get_if<Matrices<float>>(&matrices_)) {
    ABSL_ASSIGN_OR_RETURN(const bool exact_enough, Measure(*single, log_masses));
    if (exact_enough) return absl::OkStatus();
    Use<double>(nullptr);
  }
  return Measure(std::get<Matrices<double>>(matrices_), log_masses).status();
}

void RankRows::WriteLogPlan(double constant, MutableTensorView out) {
  const auto write = [&]<typename T>(Matrices<T>& matrices) {
    T* plan = out.dtype == kDTypeOf<T> ? static_cast<T*>(out.data) : matrices.kernel;
    const std::vector<T> u(u_.begin(), u_.end());
    SubtractTerms(extents_, matrices.logits, u.data(), matrices.peaks.data(), matrices.sums.data(),
                  static_cast<T>(-constant), plan);
    if (plan != out.data) Convert({plan, out.size, kDTypeOf<T>}, out);
  };
  std::visit(write, matrices_);
}

void RankRows::WriteShares(std::span<double> shares, std::span<double> log_sums) const {
  const auto& matrices = std::get<Matrices<double>>(matrices_);
  const auto [rows, columns] = extents_;
  std::vector<double> scale(columns);
  for (size_t j = 0; j < columns; ++j) scale[j] = std::exp(matrices.shift[j] - u_[j]);
  for (size_t i = 0; i < rows; ++i) {
    const double inverse = 1 / matrices.sums[i];
    for (size_t j = 0; j < columns; ++j) {
      shares[i * columns + j] = matrices.kernel[i * columns + j] * scale[j] * inverse;
    }
    log_sums[i] = matrices.peaks[i] + std::log(matrices.sums[i]);
  }
}

}  // namespace gradwire::sinkhorn
