#include "worker/app/tasks/task_flags.h"

#include <map>

#include "absl/strings/str_format.h"
#include "common/base/file.h"
#include "common/compression/method.h"
#include "common/rpc/connection_flags.h"
#include "worker/app/run/resume_flag.h"
#include "worker/app/run/split_flag.h"
#include "worker/app/train/progress.h"

namespace gradwire::app {
namespace {

const CLI::Range kCount(int64_t{1}, int64_t{1} << 16);
const CLI::Range kPositive(1e-30, 1e30, "POSITIVE");

// A flag whose value is one of the names of `choices`, the first being the default.
template <typename T>
void AddChoice(CLI::App& app, const char* flag, T& value,
               const std::vector<std::pair<std::string, T>>& choices, const char* help) {
  std::vector<std::string> names;
  for (const auto& choice : choices) names.push_back(choice.first);
  value = choices[0].second;
  const auto choose = [&value, by_name = std::map(choices.begin(), choices.end())](
                          const std::string& name) { value = by_name.at(name); };
  app.add_option_function<std::string>(flag, choose, help)
      ->check(CLI::IsMember(names))
      ->default_str(names[0]);
}

// Without the run's length, so that a run can be extended. Jobs store a hash of this text, so a new
// setting is to add to it only when it is given.
std::string IdentityOf(const std::string& task, const TaskSettings& settings) {
  const auto& experts = settings.experts;
  return absl::StrFormat("%s %.17g %d %d %d %d %d %.17g %d %s", task, settings.learning_rate,
                         settings.batch_size, settings.rlhf.actors, settings.rlhf.rollouts,
                         experts.count, experts.k, experts.capacity_factor, experts.balance,
                         settings.denoise.stratify);
}

}  // namespace

TaskFlags::Command& TaskFlags::Add(CLI::App& app, const char* name, const char* help,
                                   absl::Status (*run)(const TaskSettings&), uint64_t rounds) {
  Command& command = commands_.emplace_back(app.add_subcommand(name, help), run);
  TaskSettings& settings = command.settings;
  CLI::App& flags = *command.app->fallthrough();
  settings.rounds = rounds;
  flags.option_defaults()->always_capture_default()->group("Job");
  AddPlaceFlags(flags, settings.group);
  flags.add_option("--rounds", settings.rounds, "The round or step to reach")
      ->check(CLI::Range(0, INT32_MAX));
  flags.add_option("--seed", settings.seed)->check(CLI::Range(int64_t{0}, INT64_MAX));
  flags.add_option("--summary", settings.summary, "Write the results here as JSON");
  flags.add_flag("--quiet", settings.quiet, "Print only errors");
  AddConnectionFlags(flags, settings.group, command.token_file, "this worker's");
  flags.option_defaults()->group("Task");
  return command;
}

void TaskFlags::AddLearning(Command& command, double learning_rate, double density) {
  TaskSettings& settings = command.settings;
  CLI::App& flags = *command.app;
  settings.learning_rate = learning_rate;
  command.usual_density = density;
  flags.add_option("--compressor", command.compressor, "none, dgc, stc (the default) or signsgd");
  flags.add_option(
      "--density", command.density,
      absl::StrCat("The share of entries that dgc or stc sends; by default ", density));
  flags.add_option("--learning-rate,--lr", settings.learning_rate)->check(kPositive);
  flags.add_option("--batch-size", settings.batch_size, "Examples a step on this worker")
      ->check(kCount);
  flags.add_option("--threads", settings.threads, "For the model's arithmetic")
      ->check(CLI::Range(1, 1024));
}

void TaskFlags::AddRun(Command& command) {
  command.trains_on_server = true;
  AddResumeFlag(*command.app, command.settings.resume);
  command.app
      ->add_option("--guard", command.guard,
                   "No push counts for more than this many times the usual norm. By default only "
                   "gross outliers are stopped; 0 is off")
      ->group("Job");
}

void TaskFlags::AddData(Command& command, const std::string& split) {
  command.app->add_option("--data", command.settings.data,
                          "A folder of IDX or .npy files; else Fashion-MNIST");
  AddSplitFlag(*command.app, command.settings.split, split);
}

void TaskFlags::AddGraph(Command& command, const std::string& usual) {
  TaskSettings& settings = command.settings;
  CLI::App& flags = *command.app;
  settings.graph.name = usual;
  CLI::Option* named = flags.add_option("--graph", settings.graph.name, "A built-in graph")
                           ->check(CLI::IsMember({"exponential", "symmetric-exponential", "ring",
                                                  "one-way-ring", "complete", "grid", "star"}));
  CLI::Option* edges =
      flags
          .add_option("--edges", settings.graph.edges, "A file of lines: sender receiver [weight]")
          ->excludes(named);
  flags.add_flag("--undirected", settings.graph.undirected, "Each line links both ways")
      ->needs(edges);
  flags.add_option("--peer-address", settings.group.peer_address,
                   "HOST:PORT for the neighbours to dial, or relay; else GRADWIRE_PEER_ADDRESS");
  flags.add_option("--peer-listen", settings.group.peer_listen,
                   "Where to listen, if not there; else GRADWIRE_PEER_LISTEN");
}

void TaskFlags::AddRegression(Command& command) {
  using topology::DiffusionMethod;
  using topology::RegressionLoss;
  auto& regress = command.settings.regress;
  CLI::App& flags = *command.app;
  AddChoice(flags, "--loss", regress.loss,
            {{"linear", RegressionLoss::kLinear}, {"logistic", RegressionLoss::kLogistic}}, "");
  AddChoice(flags, "--method", regress.diffusion.method,
            {{"exact-diffusion", DiffusionMethod::kExactDiffusion},
             {"diffusion", DiffusionMethod::kDiffusion},
             {"gradient-tracking", DiffusionMethod::kGradientTracking}},
            "");
  flags.add_option("--step-size", regress.diffusion.step_size)->check(kPositive);
  flags.add_flag("--lazy,!--no-lazy", regress.diffusion.lazy,
                 "Exact diffusion mixes with (I + W) / 2, or else with W");
  flags.add_option("--ridge", regress.ridge, "By default 0.1 for logistic and 0 for linear")
      ->check(CLI::Range(0.0, 1e30));
  CLI::Option* features = flags.add_option("--features", regress.features,
                                           "An IDX or .npy file, an example a row; else seeded");
  flags.add_option("--targets", regress.targets, "One number an example")->needs(features);
  features->needs("--targets");
  flags
      .add_flag("--own-data", regress.own_data,
                "Use all the rows, even if other ranks hold the same")
      ->needs(features);
  flags.add_option("--examples", regress.examples, "Of a seeded problem, on each rank")
      ->check(kCount);
  flags.add_option("--dimensions", regress.dimensions, "Of a seeded problem")
      ->check(CLI::Range(1, 2048));
  flags.add_option("--trace", regress.trace, "Write each step's distance from the optimum as CSV");
}

TaskFlags::TaskFlags(CLI::App& app) {
  Command& rlhf =
      Add(app, "rlhf", "Train a token policy with PPO through a replay table", RunRlhf, 400);
  rlhf.settings.split = {Split::kNone};
  AddRun(rlhf);
  AddLearning(rlhf, 0.01, 0.05);
  rlhf.app->add_option("--actors", rlhf.settings.rlhf.actors, "The first ranks; 0 takes half")
      ->check(CLI::NonNegativeNumber);
  rlhf.app->add_option("--rollouts", rlhf.settings.rlhf.rollouts, "By each actor between passes")
      ->check(kCount);

  Command& experts =
      Add(app, "experts", "Train a mixture of experts, routed over the group", RunExperts, 2000);
  auto& mixture = experts.settings.experts;
  AddRun(experts);
  AddLearning(experts, 0.2, 0.01);
  AddData(experts, "by-class");
  experts.app->add_option("--experts", mixture.count)->check(CLI::Range(1, 1024));
  experts.app->add_option("--top-k", mixture.k, "Experts for each example");
  experts.app->add_option("--capacity-factor", mixture.capacity_factor)->check(kPositive);
  experts.app->add_flag("--balance,!--no-balance", mixture.balance,
                        "Route by Sinkhorn, or else by the largest logits");

  Command& denoise =
      Add(app, "denoise", "Train a denoising model with stratified timesteps", RunDenoise, 1000);
  AddRun(denoise);
  AddLearning(denoise, 0.001, 0.02);
  AddData(denoise, "iid");
  denoise.app->add_option("--stratify", denoise.settings.denoise.stratify)
      ->check(CLI::IsMember({"bands", "any", "off"}));
  denoise.app
      ->add_option("--variance-batches", denoise.settings.denoise.variance_batches,
                   "Global batches on which the trained model's loss is compared")
      ->check(CLI::Range(2, 1 << 20));

  Command& gossip =
      Add(app, "gossip", "Train a classifier by averaging with neighbours", RunGossip, 2000);
  AddLearning(gossip, 0.03, 0.02);
  AddData(gossip, "iid");
  AddGraph(gossip, "ring");
  gossip.app->add_option("--model", gossip.settings.model)
      ->check(CLI::IsMember({"logistic", "mlp", "cnn", "lstm"}));
  gossip.app->add_option("--momentum", gossip.settings.gossip.momentum)
      ->check(CLI::Range(0.0, kMaxMomentum));
  gossip.app->add_option(
      "--mix-rate", gossip.settings.gossip.mix_rate,
      "How far a compressed average moves, in (0, 1]; by default the density, up to 0.3");

  Command& regress =
      Add(app, "regress", "Solve a regression by averaging with neighbours", RunRegress, 2000);
  AddGraph(regress, "");
  AddRegression(regress);
}

absl::StatusOr<TrainingOptions> TaskFlags::OptionsOf(const Command& command,
                                                     const std::optional<Recipe>& stored) {
  Compressor compressor = {.method = stored ? stored->uplink.method : Method::kStc};
  if (command.compressor) {
    ABSL_ASSIGN_OR_RETURN(compressor.method, ParseMethod(*command.compressor));
  }
  const bool inherits = stored && stored->uplink.method == compressor.method;
  const double density =
      command.density.value_or(inherits ? stored->uplink.density : command.usual_density);
  ABSL_RETURN_IF_ERROR(Validate(Stc(density)));
  if (FindMethod(compressor.method)->sparse()) compressor.density = density;
  TrainingOptions options = {.compressor = compressor, .guard = command.guard};
  // An actor's push has no gradient, and must weigh nothing.
  if (command.run == RunRlhf) options.aggregation = Aggregation::kWeightedMean;
  // Neighbours need a run only for its census, and leave alone any model that the job has.
  if (!command.trains_on_server) options.name = "neighbors";
  return options;
}

absl::Status TaskFlags::Run(const std::function<bool()>& interrupted) {
  Command& command =
      *std::ranges::find_if(commands_, [](const Command& each) { return each.app->parsed(); });
  TaskSettings& settings = command.settings;
  settings.options = [&command](const auto& stored) { return OptionsOf(command, stored); };
  ABSL_ASSIGN_OR_RETURN(const TrainingOptions options, settings.options(std::nullopt));
  ABSL_RETURN_IF_ERROR(ChooseRecipe(options, {}).status());
  if (command.run == RunExperts && command.app->count("--learning-rate") > 0)
    settings.experts.sign_rate = settings.learning_rate;
  if (settings.regress.own_data) settings.split = {Split::kNone};
  settings.identity = IdentityOf(command.app->get_name(), settings);
  ABSL_RETURN_IF_ERROR(ApplyTokenFile(command.token_file, settings.group));
  settings.group.interrupted = interrupted;
  if (!settings.quiet) settings.group.on_wait = ShowWait;
  for (const std::string& path : {settings.summary, settings.regress.trace}) {
    if (!path.empty()) ABSL_RETURN_IF_ERROR(CheckWritable(path));
  }
  return command.run(settings);
}

}  // namespace gradwire::app
