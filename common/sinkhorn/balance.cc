#include "common/sinkhorn/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/formats/archive.h"
#include "common/sinkhorn/rank_rows.h"
#include "common/sinkhorn/real_rows.h"
#include "gradwire/tensor.h"

namespace gradwire::sinkhorn {
namespace {

// float32 sums cannot show an error much below this.
constexpr double kLeastSingleTolerance = 1e-5;

// The sequence of column terms for one problem. Every rank runs it on the same sums.
//
// A plain sweep adds to u the log of each expert's excess. Sharp logits need thousands of those, so
// later sweeps add Nesterov's momentum, which is dropped whenever it points uphill.
class Scaler {
 public:
  explicit Scaler(std::vector<double> start) : u_(std::move(start)), plain_(u_), best_(u_) {}

  std::span<const double> u() const { return u_; }
  const Convergence& outcome() const { return outcome_; }
  bool done() const { return done_; }
  // Whether the last sweep was not the best, and u has gone back to that.
  bool went_back() const { return went_back_; }

  void Skip() { done_ = true; }

  void Observe(std::span<const double> log_masses, uint64_t tokens, const BalanceOptions& options) {
    const double error = BalanceError(log_masses, tokens);
    const bool better = ++outcome_.sweeps == 1 || error <= outcome_.error;
    if (better) {
      outcome_.error = error;
      best_ = u_;
    }
    outcome_.converged = error <= options.tolerance;
    done_ = outcome_.converged || outcome_.sweeps >= options.max_sweeps;
    if (done_) {
      went_back_ = !better;
      u_ = best_;
    } else {
      Advance(log_masses, std::log(static_cast<double>(tokens) / static_cast<double>(u_.size())));
    }
  }

 private:
  void Advance(std::span<const double> log_masses, double log_target) {
    constexpr int kPlainSweeps = 4;
    double slope = 0;
    std::vector<double> moved(u_.size());
    for (size_t j = 0; j < u_.size(); ++j) {
      const double excess = log_masses[j] - log_target;
      moved[j] = u_[j] + excess - plain_[j];
      plain_[j] = u_[j] + excess;
      slope += std::expm1(excess) * moved[j];
    }
    run_ = outcome_.sweeps > kPlainSweeps && slope > 0 ? run_ + 1 : 0;
    for (size_t j = 0; j < u_.size(); ++j) u_[j] = plain_[j] + run_ / (run_ + 3) * moved[j];
  }

  std::vector<double> u_;
  std::vector<double> plain_;  // Where the last plain sweep led.
  std::vector<double> best_;
  double run_ = 0;  // Sweeps since the momentum was dropped.
  Convergence outcome_;
  bool done_ = false;
  bool went_back_ = false;
};

absl::Status CheckBalanceOptions(const BalanceOptions& options, const Logits& logits) {
  if (!(options.tolerance >= 0)) {
    return Invalid("the tolerance must not be negative, not ", options.tolerance);
  }
  if (options.max_sweeps < 1) return Invalid("max_sweeps must be at least 1");
  if (!options.start.empty() && (options.start.size() != logits.problems * logits.experts ||
                                 !(Peak(View(options.start)) <= 4 * kMaxLogit))) {
    return Invalid("the starting scalings must be ", logits.problems * logits.experts,
                   " finite numbers, one an expert and problem");
  }
  return absl::OkStatus();
}

struct Problem {
  RankRows own_rows;
  Scaler scaler;
  std::unique_ptr<float[]> scratch;
  RealRows rows;
  std::optional<uint64_t> real_tokens = std::nullopt;  // Of all ranks, after the first sweep.
};

// Its plan's memory, if that is float32, first serves as scratch for its rows.
Problem MakeProblem(const Logits& logits, size_t index, const BalanceOptions& options,
                    const std::optional<MutableTensorView>& log_plan) {
  std::unique_ptr<float[]> own;
  float* scratch = nullptr;
  if (log_plan && logits.values.dtype != DType::kFloat64 &&
      options.tolerance >= kLeastSingleTolerance) {
    if (log_plan->dtype == DType::kFloat32) {
      scratch = static_cast<float*>(log_plan->data) + index * logits.problem_size();
    } else {
      own = std::make_unique_for_overwrite<float[]>(logits.problem_size());
      scratch = own.get();
    }
  }
  std::vector<double> start(logits.experts);
  if (!options.start.empty()) {
    std::copy_n(&options.start[index * logits.experts], logits.experts, start.begin());
  }
  RealRows rows(logits.Problem(index), logits.experts);
  return {RankRows(rows.logits(), logits.experts, scratch), Scaler(start), std::move(own),
          std::move(rows)};
}

// One sweep of the problems that are not done. Returns the tokens of all ranks. `exact` says that
// every rank works in float64.
absl::StatusOr<uint64_t> SweepOnce(std::span<Problem*> open, Share mine,
                                   const BalanceOptions& options, bool exact, uint64_t least_tokens,
                                   Collective& group) {
  const size_t experts = mine.terms.experts;
  mine.values.resize(open.size() * experts);
  for (size_t p = 0; p < open.size(); ++p) {
    const absl::Status measured =
        open[p]->own_rows.LogMasses(open[p]->scaler.u(), {&mine.values[p * experts], experts});
    if (!measured.ok()) return group.Refuse(measured);
  }
  ABSL_ASSIGN_OR_RETURN(const Share all, group.Combine(mine));
  for (size_t p = 0; p < open.size(); ++p) {
    const std::span masses(&all.values[p * experts], experts);
    std::optional<uint64_t>& tokens = open[p]->real_tokens;
    if (!tokens)
      tokens = exact ? RealTokens(masses, all.tokens, 0) : RealTokens(masses, all.tokens);
    if (*tokens < least_tokens) {
      open[p]->scaler.Skip();
      continue;
    }
    if (const auto masked = std::ranges::find(masses, -INFINITY);
        *tokens > 0 && masked != masses.end())
      return Invalid("expert ", masked - masses.begin(), " is masked for every token");
    open[p]->scaler.Observe(masses, *tokens, options);
  }
  return all.tokens;
}

}  // namespace

absl::StatusOr<Logits> Logits::Create(TensorView values, std::span<const int64_t> shape) {
  if (shape.size() < 2 || !IsFloat(values.dtype)) {
    return Invalid("the logits must be floating-point numbers of shape (..., tokens, experts)");
  }
  ABSL_RETURN_IF_ERROR(InContext("logits", ValidateShape(shape)));
  Logits logits = {values, 1, static_cast<size_t>(shape[shape.size() - 2]),
                   static_cast<size_t>(shape.back())};
  if (logits.experts < 1 || logits.experts > kMaxExperts) {
    return Invalid("there must be 1 to ", kMaxExperts, " experts, not ", logits.experts);
  }
  for (int64_t extent : shape.first(shape.size() - 2)) {
    logits.problems = std::min(logits.problems * static_cast<size_t>(extent), kMaxLogits);
  }
  if (logits.problems * logits.experts > kMaxShareValues) {
    return Invalid("problems times experts is over the limit of ", kMaxShareValues);
  }
  if (values.size != logits.problems * logits.problem_size()) {
    return Invalid("there are ", values.size, " logits for a shape that has ",
                   logits.problems * logits.problem_size());
  }
  return logits;
}

absl::StatusOr<Balanced> Balance(const Logits& logits, const BalanceOptions& options,
                                 Collective& group, std::optional<MutableTensorView> log_plan,
                                 Terms terms, uint64_t least_tokens) {
  if (const absl::Status valid = CheckBalanceOptions(options, logits); !valid.ok()) {
    return group.Refuse(valid);
  }
  terms.combination = Combination::kSweep;
  terms.experts = static_cast<uint32_t>(logits.experts);
  terms.problems = static_cast<uint32_t>(logits.problems);
  terms.tolerance = options.tolerance;
  terms.max_sweeps = static_cast<uint32_t>(options.max_sweeps);
  terms.start_checksum = Crc32c(View(options.start).bytes());
  std::vector<Problem> problems;
  for (size_t p = 0; p < logits.problems; ++p) {
    problems.push_back(MakeProblem(logits, p, options, log_plan));
  }
  std::vector<Problem*> open;
  for (Problem& problem : problems) open.push_back(&problem);
  const bool exact = !log_plan || options.tolerance < kLeastSingleTolerance;
  Balanced balanced;
  do {
    ABSL_ASSIGN_OR_RETURN(balanced.tokens, SweepOnce(open, {terms, logits.tokens, {}}, options,
                                                     exact, least_tokens, group));
    std::erase_if(open, [](const Problem* problem) { return problem->scaler.done(); });
    ++terms.step;
  } while (!open.empty());

  for (size_t p = 0; p < problems.size(); ++p) {
    auto& [own_rows, scaler, scratch, rows, tokens] = problems[p];
    balanced.real_tokens.push_back(tokens.value());
    balanced.problems.push_back(scaler.outcome());
    // A constant added to u changes nothing, and would add up over warm starts.
    const std::span<const double> u = scaler.u();
    const double highest = std::ranges::max(u);
    for (double term : u) balanced.scalings.push_back(term - highest);
    if (!log_plan) continue;
    std::vector<double> unused(logits.experts);
    if (scaler.went_back()) ABSL_RETURN_IF_ERROR(own_rows.LogMasses(u, unused));
    const MutableTensorView plan =
        log_plan->Slice(p * logits.problem_size(), logits.problem_size());
    const MutableTensorView real = plan.Slice(0, rows.logits().size);
    own_rows.WriteLogPlan(-std::log(static_cast<double>(*tokens)), real);
    rows.Scatter(real, -INFINITY, plan);
  }
  return balanced;
}

}  // namespace gradwire::sinkhorn
