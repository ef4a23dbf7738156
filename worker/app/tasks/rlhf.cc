// Every rank takes part in each round. An actor pushes no gradient and weighs nothing, so it
// follows the policy for the price of the compressed results.
#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "gradwire/torch/optimizer.h"
#include "torch/optim/adam.h"
#include "worker/app/data/digest.h"
#include "worker/app/run/divergence.h"
#include "worker/app/tasks/task_run.h"
#include "worker/app/tasks/task_support.h"
#include "worker/app/tasks/token_policy.h"

namespace gradwire::app {
namespace {

class PolicyTraining {
 public:
  // A worker that is alone plays both parts.
  PolicyTraining(const TaskSettings& settings, TaskRun& run, int actors)
      : settings_(settings),
        run_(run),
        actors_(actors),
        learners_(std::max(1, run.group().world_size() - actors)),
        learner_(run.group().rank() - (run.group().world_size() - learners_)),
        adam_(policy_.parameters(), settings.learning_rate) {}

  absl::Status Run() {
    ABSL_RETURN_IF_ERROR(run_.KeepInStep([this] { return Train(); }));
    // The rewards are from 0 to 1, and so is the error of a critic that knows nothing.
    constexpr int64_t kRollouts = 256;
    ABSL_RETURN_IF_ERROR(DivergenceWatch(1).Judge({policy_.CriticError(kRollouts)}));
    ABSL_RETURN_IF_ERROR(optimizer_->Conclude());
    TaskResults results = {{"rounds", round()},
                           {"role", learner_ < 0 ? "actor" : "learner"},
                           {"chance", 1.0 / TokenPolicy::kVocabulary},
                           {"rewards", rewards_},
                           {"weights_sha256", optimizer_->exchange().WeightsSha256()}};
    if (!rewards_.empty()) results.emplace_back("reward", rewards_.back());
    return run_.Finish(results);
  }

 private:
  uint64_t round() const { return optimizer_->exchange().round(); }

  // It starts with a wave of rollouts, which the limit makes push out all that were there.
  absl::Status Train() {
    Group& group = run_.group();
    ABSL_ASSIGN_OR_RETURN(
        optimizer_, DistributedOptimizer::Create(adam_, policy_, group, run_.entry().options));
    if (run_.AlreadyFinished(round())) return absl::OkStatus();
    const int64_t items = actors_ * settings_.rlhf.rollouts;
    const auto batch_size = static_cast<int>(settings_.batch_size);
    // A table keeps its limit, and a later run of the job may need another.
    ABSL_ASSIGN_OR_RETURN(
        buffer_, ReplayBuffer::Open(
                     group, absl::StrCat("rollouts-", items),
                     {.sample_batch_size = batch_size, .limit = items, .seed = settings_.seed}));
    ABSL_RETURN_IF_ERROR(run_.AnswerRollCall());
    ABSL_RETURN_IF_ERROR(optimizer_->Sync());
    torch::manual_seed(SeededRandom(settings_.seed, static_cast<uint64_t>(group.rank())).Next() +
                       round());
    while (round() < settings_.rounds) {
      ABSL_RETURN_IF_ERROR(Collect());
      ABSL_RETURN_IF_ERROR(Learn(static_cast<size_t>((items - 1) / learners_ / batch_size + 1)));
    }
    return absl::OkStatus();
  }

  // Fills the table and normalises it, and notes the actors' mean reward.
  absl::Status Collect() {
    Group& group = run_.group();
    double reward = 0;
    if (group.rank() < actors_) {
      const Batch batch = policy_.Rollout(settings_.rlhf.rollouts);
      ABSL_RETURN_IF_ERROR(AsDivergence(Append(*buffer_, batch).status()));
      reward = batch.info.at("reward").mean().item<double>();
      group.Report(Measure::kReward, reward);
    }
    // The sum also keeps the learners from starting too soon.
    ABSL_RETURN_IF_ERROR(SumOverRanks(group, {&reward, 1}));
    rewards_.push_back(reward / actors_);
    if (learner_ == 0) ABSL_RETURN_IF_ERROR(buffer_->Normalize("advantages"));
    return AwaitAllRanks(group);
  }

  // One pass over the table, a round for each batch.
  absl::Status Learn(size_t steps) {
    std::vector<std::vector<uint64_t>> batches;
    if (learner_ >= 0) {
      ABSL_ASSIGN_OR_RETURN(batches, buffer_->BeginPass(learner_, learners_));
    }
    batches.resize(steps);
    for (size_t step = 0; step < steps && round() < settings_.rounds; ++step) {
      adam_.zero_grad();
      double loss_value = 0;
      if (!batches[step].empty()) {
        ABSL_ASSIGN_OR_RETURN(const Sampled sampled, buffer_->Read(batches[step]));
        if (sampled.ids.empty()) return Refused("another program has changed the table");
        const torch::Tensor loss = policy_.Loss(ToBatch(sampled.batch));
        loss.backward();
        run_.group().Report(Measure::kLoss, loss_value = loss.item<double>());
      }
      ABSL_RETURN_IF_ERROR(AsDivergence(optimizer_->Step(batches[step].size()).status()));
      ABSL_RETURN_IF_ERROR(run_.NoteStep(round(), loss_value));
    }
    return absl::OkStatus();
  }

  const TaskSettings& settings_;
  TaskRun& run_;
  int actors_;
  int learners_;
  int learner_;  // Negative for an actor.
  TokenPolicy policy_;
  torch::optim::Adam adam_;
  std::vector<double> rewards_;
  std::unique_ptr<ReplayBuffer> buffer_;
  std::unique_ptr<DistributedOptimizer> optimizer_;
};

}  // namespace

absl::Status RunRlhf(const TaskSettings& settings) {
  ABSL_ASSIGN_OR_RETURN(const GroupOptions options, WithEnvironment(settings.group));
  const int ranks = options.world_size.value_or(1);
  const int actors = settings.rlhf.actors != 0 ? settings.rlhf.actors : std::max(1, ranks / 2);
  if (options.world_size && actors > std::max(1, ranks - 1)) {
    return Invalid("--actors is ", actors, ", which leaves none of the ", ranks, " ranks to learn");
  }
  torch::set_num_threads(settings.threads);
  torch::manual_seed(settings.seed);
  TaskRun run(settings);
  ABSL_RETURN_IF_ERROR(run.Join());
  // The actors make the data, so there is none to divide, and the seeds may differ.
  ABSL_RETURN_IF_ERROR(run.Enter({.examples = Digest({"rollouts"}), .sums = {1}}));
  return PolicyTraining(settings, run, actors).Run();
}

}  // namespace gradwire::app
