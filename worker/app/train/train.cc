#include "worker/app/train/train.h"

#include <iostream>
#include <sstream>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "gradwire/torch/optimizer.h"
#include "torch/serialize.h"
#include "torch/utils.h"
#include "worker/app/train/batches.h"
#include "worker/app/train/checkpoint.h"
#include "worker/app/train/learner.h"
#include "worker/app/train/progress.h"
#include "worker/app/train/summary.h"

namespace gradwire::app {
namespace {

template <typename Saved>
std::string ArchiveOf(const Saved& saved) {
  std::ostringstream archive;
  torch::save(saved, archive);
  return std::move(archive).str();
}

class TrainingRun {
 public:
  TrainingRun(const TrainSettings& settings, Learner& learner, DataPart part, Group& group)
      : settings_(settings), learner_(learner), part_(std::move(part)), group_(group) {}

  // `saved` is the checkpoint to go on from, if there is one.
  absl::Status Start(std::optional<Checkpoint> saved) {
    ABSL_ASSIGN_OR_RETURN(
        optimizer_, DistributedOptimizer::CreateUnsynced(learner_.optimizer(), *learner_.model(),
                                                         group_, settings_.training));
    if (saved) {
      ABSL_RETURN_IF_ERROR(InContext("checkpoint " + Quote(settings_.checkpoint), Restore(*saved)));
      earlier_ = {.bytes_up = saved->bytes_up,
                  .bytes_down = saved->bytes_down,
                  .finished = saved->finished};
      warmup_bytes_up_ = saved->warmup_bytes_up;
      steps_ = saved->steps;
    }
    return optimizer_->Sync();
  }

  absl::Status Run() {
    const bool finished = AlreadyFinished();
    if (finished) {
      Say(absl::StrCat("job ", Quote(settings_.group.job), " has already finished ", round(),
                       " rounds\n"));
    }
    const absl::Time start = SteadyNow();
    const absl::Status trained = finished && automatic() ? absl::OkStatus()
                                 : automatic()           ? TrainUnderAuto()
                                                         : TrainRounds();
    train_seconds_ = SecondsSince(start);
    const bool saves = resumable_ && !settings_.checkpoint.empty();
    const absl::Status saved = saves ? SaveCheckpoint() : absl::OkStatus();
    if (absl::IsCancelled(trained) && saved.ok()) {
      return absl::CancelledError(absl::StrCat("stopped by a signal after round ", round(),
                                               saves ? "; the checkpoint is saved" : ""));
    }
    ABSL_RETURN_IF_ERROR(saved);
    ABSL_RETURN_IF_ERROR(trained);
    group_.Close();
    return Report();
  }

 private:
  bool automatic() const { return settings_.training.recipe.has_value(); }
  // Includes a round that overlap has left running.
  uint64_t round() const {
    return optimizer_->exchange().round() + (optimizer_->exchange().ahead() ? 1 : 0);
  }
  uint64_t bytes_up() const { return earlier_.bytes_up + group_.stats().up.round_bytes; }
  uint64_t bytes_down() const { return earlier_.bytes_down + group_.stats().down.round_bytes; }

  // Only a checkpoint says how many steps a finished job has had, and so whether more are wanted.
  bool AlreadyFinished() const {
    const bool finished = optimizer_->exchange().job_finished();
    if (settings_.steps) return finished && !(earlier_.finished && steps_ < *settings_.steps);
    return round() >= settings_.rounds && round() > 0 && (finished || !automatic());
  }

  bool InWarmup(uint64_t round) const {
    const Compressor& compressor = settings_.training.compressor;
    return DensityInRound(compressor, round) > compressor.density;
  }

  void Say(const std::string& text) const {
    if (!settings_.quiet) std::cout << text << std::flush;
  }

  // `position` is the place in the schedule. Returns the loss.
  absl::StatusOr<double> TrainStep(uint64_t step, uint64_t position) {
    const double warmth = std::min(
        1.0, static_cast<double>(step + 1) / static_cast<double>(learner_.warmup_steps() + 1));
    learner_.optimizer().param_groups()[0].options().set_lr(
        warmth * CosineRate(settings_.learning_rate, position, settings_.decay_rounds));
    learner_.optimizer().zero_grad();
    const double loss = learner_.Backward(part_.Batch(step, settings_.batch_size), group_);
    const uint64_t next_round = round() + 1;
    // As in federated averaging, a worker with explicit settings weighs as much as its data.
    const absl::Status stepped =
        optimizer_->Step(automatic() ? settings_.batch_size : part_.size()).status();
    if (IsBadUpdate(stepped)) {
      resumable_ = false;
      return Refused("training diverged in round ", next_round, ": ", stepped.message(),
                     "; try a lower --learning-rate");
    }
    ABSL_RETURN_IF_ERROR(stepped);
    return loss;
  }

  // Returns the mean loss of its batches.
  absl::StatusOr<double> TrainRound() {
    const auto steps = static_cast<uint64_t>(settings_.training.local_steps);
    const uint64_t position = round();
    double loss_sum = 0;
    for (uint64_t step = position * steps; step < (position + 1) * steps; ++step) {
      // This rewrites the alive file. A signal takes effect when the round ends.
      std::ignore = settings_.group.interrupted();
      resumable_ = step + 1 == (position + 1) * steps;
      ABSL_ASSIGN_OR_RETURN(const double loss, TrainStep(step, position));
      loss_sum += loss;
    }
    return loss_sum / static_cast<double>(steps);
  }

  absl::Status SaveCheckpointIfDue() {
    if (round() >= saved_round_ && round() - saved_round_ < settings_.checkpoint_rounds)
      return absl::OkStatus();
    saved_round_ = round();
    return SaveCheckpoint();
  }

  absl::Status TrainUnderAuto() {
    // Finishing takes the last round.
    const auto position = [&] { return settings_.steps ? steps_ : round() + 1; };
    const uint64_t end = settings_.steps.value_or(settings_.rounds);
    Progress progress(end, settings_.steps ? "step" : "round");
    for (saved_round_ = round(); position() < end;) {
      if (settings_.group.interrupted()) return absl::CancelledError();
      const uint64_t before = position();
      // A step whose wait is interrupted has been taken all the same.
      ABSL_ASSIGN_OR_RETURN(const double loss, TrainStep(steps_++, before));
      if (!settings_.quiet) progress.Update(position(), loss, bytes_up() + bytes_down());
      ABSL_RETURN_IF_ERROR(SaveCheckpointIfDue());
    }
    return optimizer_->Finish();
  }

  absl::Status TrainRounds() {
    Progress progress(settings_.rounds);
    saved_round_ = round();
    while (round() < settings_.rounds) {
      if (settings_.group.interrupted()) return absl::CancelledError();
      ABSL_RETURN_IF_ERROR(optimizer_->AwaitTurn(settings_.rounds));
      if (round() >= settings_.rounds) break;
      const bool in_warmup = InWarmup(round() + 1);
      ABSL_ASSIGN_OR_RETURN(const double loss, TrainRound());
      if (in_warmup) warmup_bytes_up_ = bytes_up();
      if (!settings_.quiet) progress.Update(round(), loss, bytes_up() + bytes_down());
      ABSL_RETURN_IF_ERROR(SaveCheckpointIfDue());
    }
    return optimizer_->exchange().ahead() ? optimizer_->Sync() : absl::OkStatus();
  }

  absl::Status SaveCheckpoint() const {
    if (settings_.checkpoint.empty()) return absl::OkStatus();
    Checkpoint checkpoint = {optimizer_->SaveState(),
                             ArchiveOf(learner_.optimizer()),
                             group_.rank(),
                             bytes_up(),
                             bytes_down(),
                             warmup_bytes_up_};
    if (automatic()) {
      checkpoint.model = ArchiveOf(learner_.model());
      checkpoint.steps = steps_;
      checkpoint.finished = optimizer_->exchange().job_finished();
    }
    return WriteFileAtomically(settings_.checkpoint, EncodeCheckpoint(checkpoint));
  }

  absl::Status Restore(const Checkpoint& saved) {
    ABSL_RETURN_IF_ERROR(optimizer_->LoadState(saved.replica, OtherJob::kRefuse));
    // The archive also holds the optimizer's settings, but the flags decide those.
    torch::optim::Optimizer& inner = learner_.optimizer();
    auto options = inner.param_groups()[0].options().clone();
    torch::load(inner, saved.optimizer.data(), saved.optimizer.size());
    inner.param_groups()[0].set_options(std::move(options));
    if (auto model = learner_.model(); automatic())
      torch::load(model, saved.model.data(), saved.model.size());
    return absl::OkStatus();
  }

  absl::Status Report() const {
    if (!settings_.save.empty()) {
      std::map<std::string, std::string> metadata = learner_.Metadata();
      metadata.insert({{"model", settings_.model}, {"rounds", absl::StrCat(round())}});
      ABSL_RETURN_IF_ERROR(optimizer_->SaveSafetensors(settings_.save, metadata));
    }
    Summary summary = {.rank = group_.rank(),
                       .rounds = round(),
                       .steps = automatic() ? steps_ : round() * settings_.training.local_steps,
                       .automatic = automatic(),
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
    const TestScore score = learner_.Score();
    summary.test_accuracy = score.accuracy;
    summary.test_loss = score.loss;
    Say(ToText(summary));
    if (settings_.summary.empty()) return absl::OkStatus();
    return WriteFileAtomically(settings_.summary, ToJson(summary));
  }

  const TrainSettings& settings_;
  Learner& learner_;
  DataPart part_;
  Group& group_;
  std::unique_ptr<DistributedOptimizer> optimizer_;
  Checkpoint earlier_;  // The byte counts of earlier processes, and whether the last finished.
  uint64_t steps_ = 0;  // Under Auto.
  // False while the model has local steps that a checkpoint would lack, and once the optimizer has
  // taken in a gradient that diverged. The last checkpoint is then the one to go on from.
  bool resumable_ = true;
  uint64_t saved_round_ = 0;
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
  torch::set_num_threads(settings.threads);
  torch::manual_seed(settings.seed);
  ABSL_ASSIGN_OR_RETURN(const auto learner, settings.language() ? MakeLanguageLearner(settings)
                                                                : MakeClassifierLearner(settings));
  ABSL_ASSIGN_OR_RETURN(const auto group, Group::Connect(group_options));
  ABSL_ASSIGN_OR_RETURN(DataPart part,
                        DataPart::Create(learner->labels(), settings.split, group->rank(),
                                         group->world_size(), settings.seed));
  TrainingRun run(settings, *learner, std::move(part), *group);
  ABSL_RETURN_IF_ERROR(run.Start(std::move(saved)));
  return run.Run();
}

}  // namespace gradwire::app
