// One rank's rows of one problem. For column terms u, S is the row softmax of logits - u, and an
// expert's mass is the sum of its column of S.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "common/sinkhorn/matrix_kernels.h"
#include "gradwire/tensor.h"

namespace gradwire::sinkhorn {

// Logits above this are refused, and those below its negative are masked.
inline constexpr double kMaxLogit = 1e300;

// It exponentiates once and then only scales, until u has moved too far for that. It works in
// float32 while that is exact enough, and otherwise in float64.
class RankRows {
 public:
  // `scratch`, if not null, has room for the logits as float32, and allows that type. It may be the
  // memory that WriteLogPlan is later given.
  RankRows(TensorView logits, size_t experts, float* scratch);

  // The log of each expert's mass. Refuses NaN and +infinity. Requires that no row is all masked.
  absl::Status LogMasses(std::span<const double> u, std::span<double> log_masses);

  // ln S + constant, for the u of the last LogMasses. The rows are then used up.
  void WriteLogPlan(double constant, MutableTensorView out);

  // S itself for that u, and each row's log-sum-exp of logits - u. Requires no scratch.
  void WriteShares(std::span<double> shares, std::span<double> log_sums) const;

 private:
  template <typename T>
  struct Matrices {
    const T* logits;
    T* kernel;  // exp(logits - shift - peak)
    std::unique_ptr<T[]> own_logits;
    std::unique_ptr<T[]> own_kernel;
    std::vector<T> shift;  // Empty until the kernel is made.
    std::vector<T> peaks;
    std::vector<T> sums;
  };

  template <typename T>
  void Use(T* scratch);
  // These say whether T is exact enough.
  template <typename T>
  absl::StatusOr<bool> MakeKernel(Matrices<T>& matrices);
  template <typename T>
  absl::StatusOr<bool> Measure(Matrices<T>& matrices, std::span<double> log_masses);
  template <typename T>
  double ExactLogMass(const Matrices<T>& matrices, size_t expert,
                      std::span<const double> row_logs) const;

  TensorView logits_;
  Extents extents_;
  std::vector<double> u_;
  std::variant<Matrices<float>, Matrices<double>> matrices_;
};

}  // namespace gradwire::sinkhorn
