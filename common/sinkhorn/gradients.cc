#include "common/sinkhorn/gradients.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/status/status_macros.h"
#include "common/sinkhorn/rank_rows.h"
#include "common/sinkhorn/real_rows.h"

namespace gradwire::sinkhorn {
namespace {

using Numbers = std::vector<double>;

struct Softmax {
  Numbers shares;
  Numbers log_sums;
};

absl::StatusOr<Softmax> RowSoftmax(TensorView logits, std::span<const double> u) {
  RankRows own_rows(logits, u.size(), nullptr);
  Numbers unused(u.size());
  ABSL_RETURN_IF_ERROR(own_rows.LogMasses(u, unused));
  Softmax softmax = {Numbers(logits.size), Numbers(logits.size / u.size())};
  own_rows.WriteShares(softmax.shares, softmax.log_sums);
  return softmax;
}

double Inner(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Solves H x = right by conjugate gradients, where H is the sum over all ranks' rows of the
// covariance matrix of that row of shares. H is singular along a constant x, which changes nothing.
absl::StatusOr<Numbers> SolveForColumns(const Numbers& shares, Numbers right, double tolerance,
                                        Share& mine, Collective& group) {
  const size_t experts = right.size();
  const auto center = [&](Numbers& numbers) {
    const double sum = std::accumulate(numbers.begin(), numbers.end(), 0.0);
    for (double& number : numbers) number -= sum / static_cast<double>(experts);
  };
  center(right);
  Numbers x(experts);
  Numbers direction = right;
  double norm = Inner(right, right);
  // An overflow on one rank must show on all, as it would after an all-reduce.
  if (!std::isfinite(norm)) return Numbers(experts, NAN);
  const double goal = norm * tolerance * tolerance;
  for (size_t step = 0; step < 4 * experts + 16 && norm > goal; ++step) {
    mine.values.assign(experts, 0);
    AddCovarianceProduct({shares.size() / experts, experts}, shares.data(), direction.data(),
                         mine.values.data());
    ++mine.terms.step;
    ABSL_ASSIGN_OR_RETURN(Share all, group.Combine(mine));
    center(all.values);
    // Sharp or masked logits can leave groups of experts that share no token.
    const double curvature = Inner(direction, all.values);
    if (!(curvature > 1e-14 * static_cast<double>(all.tokens) * Inner(direction, direction))) break;
    for (size_t j = 0; j < experts; ++j) {
      x[j] += norm / curvature * direction[j];
      right[j] -= norm / curvature * all.values[j];
    }
    const double before = std::exchange(norm, Inner(right, right));
    for (size_t j = 0; j < experts; ++j) direction[j] = right[j] + norm / before * direction[j];
  }
  return x;
}

}  // namespace

absl::StatusOr<Numbers> BalanceLoss(const Logits& logits, std::span<const double> scalings,
                                    MutableTensorView gradient) {
  Numbers losses(logits.problems);
  for (size_t p = 0; p < logits.problems; ++p) {
    const RealRows real(logits.Problem(p), logits.experts);
    const auto rows = static_cast<double>(real.rows());
    const std::span u = scalings.subspan(p * logits.experts, logits.experts);
    ABSL_ASSIGN_OR_RETURN(const Softmax plan, RowSoftmax(real.logits(), u));
    ABSL_ASSIGN_OR_RETURN(Softmax router, RowSoftmax(real.logits(), Numbers(u.size())));
    // ln P - ln Q = -u - (the plan's log-sum-exp) + (the router's).
    for (size_t i = 0; i < real.rows(); ++i) {
      const double expected_u = Inner(u, {&plan.shares[i * u.size()], u.size()});
      losses[p] += (router.log_sums[i] - plan.log_sums[i] - expected_u) / rows;
    }
    for (size_t i = 0; i < plan.shares.size(); ++i) {
      router.shares[i] = (router.shares[i] - plan.shares[i]) / rows;
    }
    real.Scatter(View(router.shares), 0,
                 gradient.Slice(p * logits.problem_size(), logits.problem_size()));
  }
  return losses;
}

// With S the rows of shares and G the plan's gradient, the result is
// G - S * (row sums of G) - S * (x - S x), for the x that makes its columns sum to zero.
absl::Status LogPlanBackward(const Logits& logits, std::span<const double> scalings,
                             TensorView plan_gradient, Collective& group,
                             MutableTensorView gradient) {
  const size_t experts = logits.experts;
  const size_t size = logits.problem_size();
  const double tolerance = logits.values.dtype == DType::kFloat64 ? 1e-12 : 1e-7;
  Share mine = {{.experts = static_cast<uint32_t>(experts),
                 .problems = static_cast<uint32_t>(logits.problems),
                 .tolerance = tolerance},
                logits.tokens,
                {}};
  for (size_t p = 0; p < logits.problems; ++p) {
    const RealRows real(logits.Problem(p), experts);
    const auto plan = RowSoftmax(real.logits(), scalings.subspan(p * experts, experts));
    if (!plan.ok()) return group.Refuse(plan.status());
    const Numbers& shares = plan->shares;
    Numbers result = real.Gather(plan_gradient.Slice(p * size, size));
    mine.values.assign(experts, 0);
    for (size_t row = 0; row < result.size(); row += experts) {
      const double sum = std::accumulate(&result[row], &result[row] + experts, 0.0);
      for (size_t j = 0; j < experts; ++j) {
        mine.values[j] += result[row + j] -= shares[row + j] * sum;
      }
    }
    ++mine.terms.step;
    ABSL_ASSIGN_OR_RETURN(Share all, group.Combine(mine));
    ABSL_ASSIGN_OR_RETURN(const Numbers x,
                          SolveForColumns(shares, std::move(all.values), tolerance, mine, group));
    for (size_t row = 0; row < result.size(); row += experts) {
      const double mean = Inner(x, {&shares[row], experts});
      for (size_t j = 0; j < experts; ++j) result[row + j] -= shares[row + j] * (x[j] - mean);
    }
    real.Scatter(View(result), 0, gradient.Slice(p * size, size));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::sinkhorn
