#include <algorithm>
#include <array>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "worker/app/data/array.h"
#include "worker/app/data/digest.h"
#include "worker/app/tasks/task_run.h"
#include "worker/app/tasks/task_support.h"

namespace gradwire::app {
namespace {

using topology::Regression;
using topology::RegressionLoss;

// Finding the optimum takes their square in memory and their cube in time.
constexpr size_t kMaxFeatures = 2048;

absl::StatusOr<Array> ReadRows(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxDataBytes));
  ABSL_ASSIGN_OR_RETURN(Array array, InContext(Quote(path), ParseArray(bytes)));
  if (array.shape.empty() || array.size() == 0) return Refused(Quote(path), " holds no rows");
  return array;
}

std::vector<double> AsDoubles(const Array& array) {
  std::vector<double> values(array.size());
  array.Read(0, values);
  return values;
}

double RidgeOf(const TaskSettings& settings) {
  const auto& regress = settings.regress;
  return regress.ridge.value_or(regress.loss == RegressionLoss::kLogistic ? 0.1 : 0);
}

// All the rows of this site's files.
absl::StatusOr<Regression> LoadRegression(const TaskSettings& settings) {
  const auto& regress = settings.regress;
  ABSL_ASSIGN_OR_RETURN(const Array features, ReadRows(regress.features));
  ABSL_ASSIGN_OR_RETURN(const Array targets, ReadRows(regress.targets));
  const auto rows = static_cast<size_t>(features.shape[0]);
  if (targets.size() != rows || targets.shape[0] != features.shape[0]) {
    return Refused(Quote(regress.targets), " must hold one number for each of the ", rows, " rows");
  }
  if (features.size() / rows > kMaxFeatures) {
    return Refused(features.size() / rows, " features are over the limit of ", kMaxFeatures);
  }
  Regression problem = {regress.loss, RidgeOf(settings), AsDoubles(features), AsDoubles(targets)};
  if (regress.loss == RegressionLoss::kLinear) return problem;
  for (double& target : problem.targets) {
    if (target != 1 && target != 0 && target != -1) {
      return Refused("a logistic target must be 1, or -1 or 0, not ", target);
    }
    target = target == 1 ? 1 : -1;
  }
  return problem;
}

// A sum for each feature makes the census refuse sites that have other numbers of them.
SiteData DescribeRows(const Regression& problem) {
  SiteData data = {
      .examples = Digest({View(problem.features).bytes(), View(problem.targets).bytes()}),
      .sums = std::vector<double>(1 + problem.dimensions())};
  data.sums[0] = static_cast<double>(problem.targets.size());
  return data;
}

absl::StatusOr<Regression> BlockOf(Regression all, const Portion& portion) {
  if (portion.parts == 1) return all;
  const auto rows = std::ssize(all.targets);
  if (rows < portion.parts)
    return Refused(rows, " rows are too few for ", portion.parts, " workers");
  const auto block = [&](const std::vector<double>& values) {
    const auto at = [&](int part) {
      return values.begin() + rows * part / portion.parts * (std::ssize(values) / rows);
    };
    return std::vector(at(portion.part), at(portion.part + 1));
  };
  return Regression{all.loss, all.ridge, block(all.features), block(all.targets)};
}

// Joins the job, and gives this rank's examples.
absl::StatusOr<Regression> EnterRegression(const TaskSettings& settings, TaskRun& run) {
  const auto& regress = settings.regress;
  Regression all;
  if (!regress.features.empty()) {
    ABSL_ASSIGN_OR_RETURN(all, LoadRegression(settings));
  }
  ABSL_RETURN_IF_ERROR(run.Join());
  if (regress.features.empty()) {
    all = SeededRegression(regress.loss, RidgeOf(settings), regress.examples, regress.dimensions,
                           settings.seed, run.group().rank());
  }
  ABSL_RETURN_IF_ERROR(run.Enter(DescribeRows(all)));
  return BlockOf(std::move(all), run.entry().portion);
}

std::string TraceCsv(const std::vector<double>& distances) {
  std::string text = "step,distance\n";
  for (size_t i = 0; i < distances.size(); ++i) {
    absl::StrAppendFormat(&text, "%d,%.6e\n", i + 1, distances[i]);
  }
  return text;
}

struct Solution {
  std::vector<double> weights;
  std::vector<double> optimum;
  std::vector<double> distances;
  double honest_loss = 0;  // About the most that this rank's loss is on the way to the optimum.
};

// The methods carry sums that a restarted rank has lost, so it always starts from the first step.
absl::StatusOr<Solution> Solve(const TaskSettings& settings, const Regression& problem,
                               TaskRun& run) {
  Group& group = run.group();
  ABSL_RETURN_IF_ERROR(run.AnswerRollCall());
  ABSL_RETURN_IF_ERROR(SetGraph(settings, group));
  ABSL_ASSIGN_OR_RETURN(const double weight, RelativeWeight(group, run.entry().portion.examples));
  const auto weigh = [weight](std::span<double> numbers) {
    for (double& number : numbers) number *= weight;
    return numbers;
  };
  topology::DiffusionOptions options = settings.regress.diffusion;
  options.steps = static_cast<int64_t>(settings.rounds);
  // Only for measuring: the method itself never uses the server's sums. Newton's steps are the same
  // for a sum as for a mean.
  ABSL_ASSIGN_OR_RETURN(options.optimum, problem.CentralOptimum([&](std::span<double> numbers) {
    return SumOverRanks(group, weigh(numbers));
  }));
  std::vector<double> weights(problem.dimensions());
  double first_losses = problem.Loss(weights);
  ABSL_RETURN_IF_ERROR(SumOverRanks(group, {&first_losses, 1}));
  const double honest_loss = std::max(
      {problem.Loss(weights), problem.Loss(options.optimum), first_losses / group.world_size()});

  uint64_t step = 0;
  const auto gradient = [&](TensorView /*weights*/, MutableTensorView out) {
    const std::span entries(static_cast<double*>(out.data), out.size);
    problem.Gradient(weights, entries);
    weigh(entries);
    const double loss = problem.Loss(weights);
    group.Report(Measure::kLoss, loss);
    return ++step <= settings.rounds ? run.NoteStep(step, loss) : absl::OkStatus();
  };
  const auto distances = group.Diffuse(options, gradient, MutableView(weights));
  if (!distances.ok()) return step == 0 ? distances.status() : AsDivergence(distances.status());
  // A worker that restarts needs the others to be still there.
  ABSL_RETURN_IF_ERROR(AwaitAllRanks(group));
  return Solution{weights, options.optimum, *distances, honest_loss};
}

}  // namespace

absl::Status RunRegress(const TaskSettings& settings) {
  constexpr double kDivergedFactor = 10;
  TaskRun run(settings);
  ABSL_ASSIGN_OR_RETURN(const Regression problem, EnterRegression(settings, run));
  Solution solution;
  ABSL_RETURN_IF_ERROR(run.KeepInStep([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(solution, Solve(settings, problem, run));
    return absl::OkStatus();
  }));
  if (!settings.regress.trace.empty()) {
    ABSL_RETURN_IF_ERROR(WriteFileAtomically(settings.regress.trace, TraceCsv(solution.distances)));
  }
  const double loss = problem.Loss(solution.weights);
  if (!(loss <= kDivergedFactor * solution.honest_loss)) {
    return Refused("the method diverged: its loss ends at ", loss,
                   ", far above where it began; try a lower --step-size");
  }
  TaskResults results = {{"rounds", settings.rounds},
                         {"loss", loss},
                         {"weights", solution.weights},
                         {"optimum", solution.optimum}};
  if (!solution.distances.empty()) results.emplace_back("distance", solution.distances.back());
  return run.Finish(results);
}

}  // namespace gradwire::app
