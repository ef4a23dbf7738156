#include "gradwire/topology.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::topology {
namespace {

template <typename T>
class Diffuser {
 public:
  Diffuser(const DiffusionOptions& options, const GradientFunction& gradient,
           const MixFunction& mix, std::span<T> weights)
      : options_(options),
        gradient_(gradient),
        mix_(mix),
        rate_(static_cast<T>(options.step_size)),
        w_(weights),
        g_(weights.size()),
        carried_(weights.begin(), weights.end()) {}

  absl::StatusOr<std::vector<double>> Run() {
    if (options_.method == DiffusionMethod::kGradientTracking) {
      ABSL_RETURN_IF_ERROR(Evaluate());
      carried_ = g_;
    }
    std::vector<double> distances;
    for (int64_t step = 0; step < options_.steps; ++step) {
      const absl::Status status = options_.method == DiffusionMethod::kDiffusion        ? Plain()
                                  : options_.method == DiffusionMethod::kExactDiffusion ? Exact()
                                                                                        : Track();
      if (!status.ok()) return InContext(absl::StrCat("step ", step + 1), status);
      if (!options_.optimum.empty()) distances.push_back(Distance());
    }
    return distances;
  }

 private:
  absl::Status Evaluate() { return gradient_(View(w_), MutableView(g_)); }

  absl::Status Plain() {
    ABSL_RETURN_IF_ERROR(Evaluate());
    for (size_t i = 0; i < w_.size(); ++i) w_[i] -= rate_ * g_[i];
    return mix_(MutableView(w_));
  }

  // It carries the last step's psi.
  absl::Status Exact() {
    ABSL_RETURN_IF_ERROR(Evaluate());
    for (size_t i = 0; i < w_.size(); ++i) {
      const T psi = w_[i] - rate_ * g_[i];
      w_[i] += psi - std::exchange(carried_[i], psi);
    }
    message_.assign(w_.begin(), w_.end());
    ABSL_RETURN_IF_ERROR(mix_(MutableView(message_)));
    for (size_t i = 0; i < w_.size(); ++i) {
      w_[i] = options_.lazy ? (w_[i] + message_[i]) / 2 : message_[i];
    }
    return absl::OkStatus();
  }

  // It carries y, the estimate of the mean gradient. w and y travel as one message.
  absl::Status Track() {
    const size_t size = w_.size();
    message_.assign(w_.begin(), w_.end());
    message_.insert(message_.end(), carried_.begin(), carried_.end());
    ABSL_RETURN_IF_ERROR(mix_(MutableView(message_)));
    for (size_t i = 0; i < size; ++i) {
      w_[i] = message_[i] - rate_ * carried_[i];
      carried_[i] = message_[size + i] - g_[i];
    }
    ABSL_RETURN_IF_ERROR(Evaluate());
    for (size_t i = 0; i < size; ++i) carried_[i] += g_[i];
    return absl::OkStatus();
  }

  double Distance() const {
    double sum = 0;
    for (size_t i = 0; i < w_.size(); ++i) sum += std::pow(w_[i] - options_.optimum[i], 2);
    return std::sqrt(sum);
  }

  const DiffusionOptions& options_;
  const GradientFunction& gradient_;
  const MixFunction& mix_;
  T rate_;
  std::span<T> w_;
  std::vector<T> g_;
  std::vector<T> carried_;
  std::vector<T> message_;
};

}  // namespace

absl::Status CheckSuits(const DiffusionOptions& options, const Graph& graph) {
  if (options.method == DiffusionMethod::kDiffusion) return absl::OkStatus();
  if (options.method == DiffusionMethod::kGradientTracking) {
    if (graph.doubly_stochastic()) return absl::OkStatus();
    return Invalid("gradient tracking needs doubly stochastic weights, and this graph's rows do ",
                   "not add up to 1; use a built-in graph, or plain diffusion");
  }
  if (!graph.symmetric()) {
    return Invalid("exact diffusion needs symmetric, doubly stochastic weights, and can diverge ",
                   "on others; use a symmetric graph such as ring, grid or symmetric_exponential",
                   graph.doubly_stochastic() ? ", or gradient tracking on this one" : "");
  }
  if (options.lazy || graph.EigenvaluesExceed(-1.0 / 3)) return absl::OkStatus();
  return Invalid("exact diffusion can mix with W itself only if every eigenvalue exceeds -1/3, ",
                 "and this graph has one that does not; keep the lazy mixing");
}

absl::StatusOr<std::vector<double>> Diffuse(const DiffusionOptions& options,
                                            const GradientFunction& gradient,
                                            const MixFunction& mix, MutableTensorView weights) {
  if (!(options.step_size > 0 && std::isfinite(options.step_size))) {
    return Invalid("step_size must be above 0, not ", options.step_size);
  }
  if (options.steps < 0) return Invalid("steps must not be negative");
  if (!options.optimum.empty() && options.optimum.size() != weights.size) {
    return Invalid("the optimum has ", options.optimum.size(), " entries, and the weights have ",
                   weights.size);
  }
  const auto run = [&]<typename T>(T* data) {
    return Diffuser<T>(options, gradient, mix, {data, weights.size}).Run();
  };
  if (weights.dtype == DType::kFloat64) return run(static_cast<double*>(weights.data));
  if (weights.dtype == DType::kFloat32) return run(static_cast<float*>(weights.data));
  return Invalid("the weights must be float32 or float64, not ", DTypeName(weights.dtype));
}

}  // namespace gradwire::topology
