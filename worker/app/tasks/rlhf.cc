// Every rank takes part in each round. An actor pushes no gradient and weighs nothing, so it
// follows the policy for the price of the compressed results.
#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "gradwire/torch/optimizer.h"
#include "torch/optim/adam.h"
#include "worker/app/tasks/task_support.h"
#include "worker/app/tasks/token_policy.h"

namespace gradwire::app {
namespace {

class PolicyTraining {
 public:
  // A worker that is alone plays both parts.
  PolicyTraining(const TaskSettings& settings, Group& group, int actors)
      : settings_(settings),
        group_(group),
        actors_(actors),
        learners_(std::max(1, group.world_size() - actors)),
        learner_(group.rank() - (group.world_size() - learners_)),
        adam_(policy_.parameters(), settings.learning_rate),
        progress_(settings, group) {}

  absl::Status Run() {
    // The limit makes each wave of rollouts push out the last.
    const int64_t items = actors_ * settings_.rlhf.rollouts;
    const auto batch_size = static_cast<int>(settings_.batch_size);
    ABSL_ASSIGN_OR_RETURN(
        buffer_, ReplayBuffer::Open(
                     group_, "rollouts",
                     {.sample_batch_size = batch_size, .limit = items, .seed = settings_.seed}));
    ABSL_ASSIGN_OR_RETURN(
        optimizer_, DistributedOptimizer::Create(adam_, policy_, group_,
                                                 {.compressor = settings_.compressor,
                                                  .aggregation = Aggregation::kWeightedMean}));
    torch::manual_seed(SeededRandom(settings_.seed, static_cast<uint64_t>(group_.rank())).Next());
    std::vector<double> rewards;
    while (round() < settings_.rounds) {
      ABSL_ASSIGN_OR_RETURN(rewards.emplace_back(), Collect());
      ABSL_RETURN_IF_ERROR(Learn(static_cast<size_t>((items - 1) / learners_ / batch_size + 1)));
    }
    TaskResults results = {{"rounds", round()},
                           {"role", learner_ < 0 ? "actor" : "learner"},
                           {"chance", 1.0 / TokenPolicy::kVocabulary},
                           {"rewards", rewards},
                           {"weights_sha256", optimizer_->exchange().WeightsSha256()}};
    if (!rewards.empty()) results.emplace_back("reward", rewards.back());
    return FinishTask(settings_, group_, results);
  }

 private:
  uint64_t round() const { return optimizer_->exchange().round(); }

  // Fills the table and normalises it. Returns the actors' mean reward.
  absl::StatusOr<double> Collect() {
    torch::Tensor reward = torch::zeros({});
    if (group_.rank() < actors_) {
      const Batch batch = policy_.Rollout(settings_.rlhf.rollouts);
      ABSL_RETURN_IF_ERROR(AsDivergence(Append(*buffer_, batch).status()));
      reward = batch.info.at("reward").mean();
      group_.Report(Measure::kReward, reward.item<double>());
    }
    // The two all-reduces also keep the learners from starting too soon.
    ABSL_ASSIGN_OR_RETURN(const torch::Tensor mean, AllReduce(group_, reward));
    if (learner_ == 0) ABSL_RETURN_IF_ERROR(buffer_->Normalize("advantages"));
    ABSL_RETURN_IF_ERROR(AllReduce(group_, reward).status());
    return mean.item<double>() * group_.world_size() / actors_;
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
        group_.Report(Measure::kLoss, loss_value = loss.item<double>());
      }
      ABSL_RETURN_IF_ERROR(AsDivergence(optimizer_->Step(batches[step].size()).status()));
      ABSL_RETURN_IF_ERROR(progress_.Update(round(), loss_value));
    }
    return absl::OkStatus();
  }

  const TaskSettings& settings_;
  Group& group_;
  int actors_;
  int learners_;
  int learner_;  // Negative for an actor.
  TokenPolicy policy_;
  torch::optim::Adam adam_;
  TaskProgress progress_;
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
  ABSL_ASSIGN_OR_RETURN(const auto group, Group::Connect(options));
  return PolicyTraining(settings, *group, actors).Run();
}

}  // namespace gradwire::app
