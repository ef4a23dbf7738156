#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "worker/app/data/array.h"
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

std::vector<double> BlockOf(const Array& array, size_t begin, size_t end) {
  const size_t width = array.size() / static_cast<size_t>(array.shape[0]);
  std::vector<float> values((end - begin) * width);
  array.Read(begin * width, values);
  return {values.begin(), values.end()};
}

absl::StatusOr<Regression> LoadRegression(const TaskSettings& settings, const Group& group) {
  const auto& regress = settings.regress;
  const double ridge = regress.ridge.value_or(regress.loss == RegressionLoss::kLogistic ? 0.1 : 0);
  if (regress.features.empty()) {
    return SeededRegression(regress.loss, ridge, regress.examples, regress.dimensions,
                            settings.seed, group.rank());
  }
  ABSL_ASSIGN_OR_RETURN(const Array features, ReadRows(regress.features));
  ABSL_ASSIGN_OR_RETURN(const Array targets, ReadRows(regress.targets));
  const auto rows = static_cast<size_t>(features.shape[0]);
  const auto parts = static_cast<size_t>(regress.own_data ? 1 : group.world_size());
  const auto part = static_cast<size_t>(regress.own_data ? 0 : group.rank());
  if (targets.size() != rows || targets.shape[0] != features.shape[0]) {
    return Refused(Quote(regress.targets), " must hold one number for each of the ", rows, " rows");
  }
  if (rows < parts) return Refused(rows, " rows are too few for ", parts, " workers");
  if (features.size() / rows > kMaxFeatures) {
    return Refused(features.size() / rows, " features are over the limit of ", kMaxFeatures);
  }
  const size_t begin = rows * part / parts;
  const size_t end = rows * (part + 1) / parts;
  Regression problem = {regress.loss, ridge, BlockOf(features, begin, end),
                        BlockOf(targets, begin, end)};
  if (regress.loss == RegressionLoss::kLinear) return problem;
  for (double& target : problem.targets) {
    if (target != 1 && target != 0 && target != -1) {
      return Refused("a logistic target must be 1, or -1 or 0, not ", target);
    }
    target = target == 1 ? 1 : -1;
  }
  return problem;
}

std::string TraceCsv(const std::vector<double>& distances) {
  std::string text = "step,distance\n";
  for (size_t i = 0; i < distances.size(); ++i) {
    absl::StrAppendFormat(&text, "%d,%.6e\n", i + 1, distances[i]);
  }
  return text;
}

}  // namespace

absl::Status RunRegress(const TaskSettings& settings) {
  ABSL_ASSIGN_OR_RETURN(const auto group, Group::Connect(settings.group));
  ABSL_ASSIGN_OR_RETURN(const Regression problem, LoadRegression(settings, *group));
  ABSL_RETURN_IF_ERROR(SetGraph(settings, *group));
  topology::DiffusionOptions options = settings.regress.diffusion;
  options.steps = static_cast<int64_t>(settings.rounds);
  // Only for measuring: the method itself never uses the server's sums.
  ABSL_ASSIGN_OR_RETURN(options.optimum, problem.CentralOptimum([&](std::span<double> numbers) {
    return group->AllReduce(MutableView(numbers), std::array<int64_t, 1>{std::ssize(numbers)});
  }));

  std::vector<double> weights(problem.dimensions());
  TaskProgress progress(settings, *group);
  uint64_t step = 0;
  const auto gradient = [&](TensorView /*weights*/, MutableTensorView out) {
    problem.Gradient(weights, {static_cast<double*>(out.data), out.size});
    const double loss = problem.Loss(weights);
    group->Report(Measure::kLoss, loss);
    return ++step <= settings.rounds ? progress.Update(step, loss) : absl::OkStatus();
  };
  const auto distances = group->Diffuse(options, gradient, MutableView(weights));
  if (!distances.ok()) return step == 0 ? distances.status() : AsDivergence(distances.status());
  if (!settings.regress.trace.empty()) {
    ABSL_RETURN_IF_ERROR(WriteFileAtomically(settings.regress.trace, TraceCsv(*distances)));
  }
  TaskResults results = {{"rounds", settings.rounds},
                         {"loss", problem.Loss(weights)},
                         {"weights", weights},
                         {"optimum", options.optimum}};
  if (!distances->empty()) results.emplace_back("distance", distances->back());
  return FinishTask(settings, *group, results);
}

}  // namespace gradwire::app
