#include "worker/app/train/train.h"

#include <iostream>
#include <sstream>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "common/base/clock.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "gradwire/torch/optimizer.h"
#include "torch/optim/sgd.h"
#include "torch/serialize.h"
#include "torch/utils.h"
#include "worker/app/train/batches.h"
#include "worker/app/train/checkpoint.h"
#include "worker/app/train/models.h"
#include "worker/app/train/progress.h"
#include "worker/app/train/summary.h"

namespace gradwire::app {
namespace {

class TrainingRun {
 public:
  TrainingRun(const TrainSettings& settings, Dataset data, Shard shard,
              std::shared_ptr<Classifier> model, Group& group)
      : settings_(settings),
        data_(std::move(data)),
        shard_(std::move(shard)),
        model_(std::move(model)),
        group_(group),
        sgd_(model_->parameters(), torch::optim::SGDOptions(settings.learning_rate)
                                       .momentum(settings.momentum)
                                       .weight_decay(settings.weight_decay)) {}

  // `saved` is the checkpoint to go on from, if there is one.
  absl::Status Start(std::optional<Checkpoint> saved) {
    ABSL_ASSIGN_OR_RETURN(optimizer_, DistributedOptimizer::CreateUnsynced(sgd_, *model_, group_,
                                                                           settings_.training));
    if (saved) {
      ABSL_RETURN_IF_ERROR(InContext("checkpoint " + Quote(settings_.checkpoint), Restore(*saved)));
      earlier_ = {.bytes_up = saved->bytes_up, .bytes_down = saved->bytes_down};
      warmup_bytes_up_ = saved->warmup_bytes_up;
    }
    return optimizer_->Sync();
  }

  absl::Status Run() {
    if (round() >= settings_.rounds && round() > 0) {
      Say(absl::StrCat("job ", Quote(settings_.group.job), " has already finished ", round(),
                       " rounds\n"));
    }
    const absl::Time start = SteadyNow();
    const absl::Status trained = TrainRounds();
    train_seconds_ = SecondsSince(start);
    const absl::Status saved = SaveCheckpoint();
    if (absl::IsCancelled(trained) && saved.ok()) {
      return absl::CancelledError(
          absl::StrCat("stopped by a signal after round ", round(),
                       settings_.checkpoint.empty() ? "" : "; the checkpoint is saved"));
    }
    ABSL_RETURN_IF_ERROR(saved);
    ABSL_RETURN_IF_ERROR(trained);
    group_.Close();
    return Report();
  }

 private:
  // Includes a round that overlap has left running.
  uint64_t round() const {
    return optimizer_->exchange().round() + (optimizer_->exchange().ahead() ? 1 : 0);
  }
  uint64_t bytes_up() const { return earlier_.bytes_up + group_.stats().up.round_bytes; }
  uint64_t bytes_down() const { return earlier_.bytes_down + group_.stats().down.round_bytes; }

  bool InWarmup(uint64_t round) const {
    const Compressor& compressor = settings_.training.compressor;
    return DensityInRound(compressor, round) > compressor.density;
  }

  void Say(const std::string& text) const {
    if (!settings_.quiet) std::cout << text << std::flush;
  }

  // Returns the mean loss of its batches.
  absl::StatusOr<double> TrainRound() {
    const auto steps = static_cast<uint64_t>(settings_.training.local_steps);
    const uint64_t first_step = round() * steps;
    sgd_.param_groups()[0].options().set_lr(
        CosineRate(settings_.learning_rate, round(), settings_.decay_rounds));
    double loss_sum = 0;
    for (uint64_t step = first_step; step < first_step + steps; ++step) {
      const auto [inputs, labels] =
          LoadBatch(data_, data_.train, shard_.Batch(step, settings_.batch_size));
      sgd_.zero_grad();
      const torch::Tensor logits = model_->Forward(inputs);
      const torch::Tensor loss = torch::cross_entropy_loss(logits, labels);
      loss.backward();
      ReportBatch(group_, loss, logits, labels);
      loss_sum += loss.item<double>();
      // As in federated averaging, a worker weighs as much as its data.
      const absl::Status stepped = optimizer_->Step(shard_.size()).status();
      if (IsBadUpdate(stepped)) {
        return Refused("training diverged in round ", first_step / steps + 1, ": ",
                       stepped.message(), "; try a lower --learning-rate");
      }
      ABSL_RETURN_IF_ERROR(stepped);
    }
    return loss_sum / static_cast<double>(steps);
  }

  absl::Status TrainRounds() {
    Progress progress(settings_.rounds);
    uint64_t saved_round = round();
    while (round() < settings_.rounds) {
      if (settings_.group.interrupted()) return absl::CancelledError();
      ABSL_RETURN_IF_ERROR(optimizer_->AwaitTurn(settings_.rounds));
      if (round() >= settings_.rounds) break;
      const bool in_warmup = InWarmup(round() + 1);
      ABSL_ASSIGN_OR_RETURN(const double loss, TrainRound());
      if (in_warmup) warmup_bytes_up_ = bytes_up();
      if (!settings_.quiet) progress.Update(round(), loss, bytes_up() + bytes_down());
      if (round() - saved_round >= settings_.checkpoint_rounds) {
        ABSL_RETURN_IF_ERROR(SaveCheckpoint());
        saved_round = round();
      }
    }
    return optimizer_->exchange().ahead() ? optimizer_->Sync() : absl::OkStatus();
  }

  absl::Status SaveCheckpoint() const {
    if (settings_.checkpoint.empty()) return absl::OkStatus();
    std::ostringstream archive;
    torch::save(sgd_, archive);
    return WriteFileAtomically(
        settings_.checkpoint,
        EncodeCheckpoint({optimizer_->SaveState(), std::move(archive).str(), group_.rank(),
                          bytes_up(), bytes_down(), warmup_bytes_up_}));
  }

  absl::Status Restore(const Checkpoint& saved) {
    ABSL_RETURN_IF_ERROR(optimizer_->LoadState(saved.replica, OtherJob::kRefuse));
    // The archive also holds the optimizer's settings, but the flags decide those.
    const auto options = static_cast<torch::optim::SGDOptions&>(sgd_.param_groups()[0].options());
    std::istringstream archive(saved.optimizer);
    torch::load(sgd_, archive);
    sgd_.param_groups()[0].set_options(std::make_unique<torch::optim::SGDOptions>(options));
    return absl::OkStatus();
  }

  absl::Status Report() const {
    if (!settings_.save.empty()) {
      ABSL_RETURN_IF_ERROR(optimizer_->SaveSafetensors(
          settings_.save, {{"model", settings_.model},
                           {"rounds", absl::StrCat(round())},
                           {"input_mean", absl::StrFormat("%.9g", data_.mean)},
                           {"input_deviation", absl::StrFormat("%.9g", data_.deviation)}}));
    }
    Summary summary = {.rank = group_.rank(),
                       .rounds = round(),
                       .parameters = ElementCount(optimizer_->exchange().spec().layout),
                       .weights_sha256 = optimizer_->exchange().WeightsSha256(),
                       .bytes_up = bytes_up(),
                       .bytes_down = bytes_down(),
                       .warmup_bytes_up = warmup_bytes_up_,
                       .train_seconds = train_seconds_,
                       .stats = group_.stats()};
    while (summary.warmup_rounds < round() && InWarmup(summary.warmup_rounds + 1)) {
      ++summary.warmup_rounds;
    }
    const TestScore score =
        Test(data_, [&](const auto& inputs) { return model_->Forward(inputs); });
    summary.test_accuracy = score.accuracy;
    summary.test_loss = score.loss;
    Say(ToText(summary));
    if (settings_.summary.empty()) return absl::OkStatus();
    return WriteFileAtomically(settings_.summary, ToJson(summary));
  }

  const TrainSettings& settings_;
  Dataset data_;
  Shard shard_;
  std::shared_ptr<Classifier> model_;
  Group& group_;
  torch::optim::SGD sgd_;
  std::unique_ptr<DistributedOptimizer> optimizer_;
  Checkpoint earlier_;  // The byte counts of earlier processes.
  uint64_t warmup_bytes_up_ = 0;
  double train_seconds_ = 0;
};

// Reads the checkpoint if there is one, and gives its rank to a worker that has none.
absl::StatusOr<std::optional<Checkpoint>> ReadCheckpoint(const std::string& path,
                                                         GroupOptions& group) {
  if (path.empty()) return std::nullopt;
  const absl::StatusOr<std::string> bytes = ReadFile(path, kMaxDataBytes);
  if (absl::IsNotFound(bytes.status())) return std::nullopt;
  ABSL_RETURN_IF_ERROR(bytes.status());
  ABSL_ASSIGN_OR_RETURN(Checkpoint saved, InContext(Quote(path), DecodeCheckpoint(*bytes)));
  if (group.rank.value_or(saved.rank) != saved.rank) {
    return Refused("checkpoint ", Quote(path), " belongs to rank ", saved.rank,
                   "; each worker needs its own");
  }
  group.rank = saved.rank;
  return saved;
}

}  // namespace

absl::Status Train(const TrainSettings& settings) {
  ABSL_ASSIGN_OR_RETURN(GroupOptions group_options, WithEnvironment(settings.group));
  for (const std::string& path : {settings.summary, settings.save, settings.checkpoint}) {
    if (!path.empty()) ABSL_RETURN_IF_ERROR(CheckWritable(path));
  }
  ABSL_ASSIGN_OR_RETURN(auto saved, ReadCheckpoint(settings.checkpoint, group_options));
  ABSL_ASSIGN_OR_RETURN(Dataset data, LoadDataset(settings.data));
  if (settings.classes != 0 && settings.classes < data.classes) {
    return Invalid("--classes is ", settings.classes, " but the data has ", data.classes);
  }
  torch::set_num_threads(settings.threads);
  torch::manual_seed(settings.seed);
  ABSL_ASSIGN_OR_RETURN(auto model,
                        MakeClassifier(settings.model, data.train.example_shape(),
                                       std::max(settings.classes, data.classes), settings.hidden));
  ABSL_ASSIGN_OR_RETURN(const auto group, Group::Connect(group_options));
  ABSL_ASSIGN_OR_RETURN(Shard shard, Shard::Create(data.train.labels, settings.split, group->rank(),
                                                   group->world_size(), settings.seed));
  TrainingRun run(settings, std::move(data), std::move(shard), std::move(model), *group);
  ABSL_RETURN_IF_ERROR(run.Start(std::move(saved)));
  return run.Run();
}

}  // namespace gradwire::app
