#include "common/base/random.h"
#include "gradwire/torch/optimizer.h"
#include "gradwire/torch/routing.h"
#include "torch/nn.h"
#include "torch/optim/adam.h"
#include "worker/app/tasks/data_task.h"
#include "worker/app/tasks/task_support.h"

namespace gradwire::app {
namespace {

constexpr int64_t kTimesteps = 1000;

// Guesses the noise in a noisy example, given its timestep. The layers supply what the example
// itself does not tell, which at late timesteps is little.
class Denoiser : public torch::nn::Module {
 public:
  explicit Denoiser(int64_t features)
      : signal_(torch::cumprod(1 - torch::linspace(1e-4, 0.02, kTimesteps), 0)),
        frequencies_(torch::logspace(-3, -1, 8)),
        input_(register_module("input", torch::nn::Linear(features, 256))),
        time_(register_module("time", torch::nn::Linear(16, 256))),
        output_(register_module("output", torch::nn::Linear(256, features))) {}

  torch::Tensor Loss(const torch::Tensor& clean, const torch::Tensor& timesteps) {
    const torch::Tensor signal = signal_.index_select(0, timesteps).unsqueeze(1);
    const torch::Tensor noise = torch::randn_like(clean);
    const torch::Tensor noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise;
    const torch::Tensor phases = timesteps.unsqueeze(1) * frequencies_;
    const torch::Tensor hidden =
        input_(signal.sqrt() * noisy) + time_(torch::cat({phases.sin(), phases.cos()}, 1));
    const torch::Tensor guess =
        (1 - signal).sqrt() * noisy + signal.sqrt() * output_(torch::relu(hidden));
    return torch::mse_loss(guess, noise);
  }

 private:
  torch::Tensor signal_;  // The share of the variance that is left at each timestep.
  torch::Tensor frequencies_;
  torch::nn::Linear input_;
  torch::nn::Linear time_;
  torch::nn::Linear output_;
};

TimestepSampler SamplerFor(const TaskSettings& settings, int rank, int world_size,
                           std::string_view mode) {
  const Stratification stratification = mode == "off"   ? Stratification::kOff
                                        : mode == "any" ? Stratification::kAnyRanks
                                                        : Stratification::kWholeBands;
  return TimestepSampler::Create({.count = kTimesteps,
                                  .stratification = stratification,
                                  .rank = rank,
                                  .world_size = world_size,
                                  .seed = settings.seed})
      .value();
}

torch::Tensor BatchLoss(Denoiser& model, const torch::Tensor& clean, const TimestepSampler& sampler,
                        uint64_t step) {
  return model.Loss(clean, DrawTimesteps(sampler, clean.size(0), step));
}

// The loss of many global batches, with the weights held still. This worker plays every rank on its
// own examples, so that it waits for nobody after its last round.
absl::StatusOr<torch::Tensor> GlobalLosses(const TaskSettings& settings, int world_size,
                                           DataTask& task, Denoiser& model, std::string_view mode) {
  const torch::NoGradGuard no_gradients;
  const torch::Tensor losses = torch::zeros(settings.denoise.variance_batches, torch::kDouble);
  uint64_t batches = settings.rounds;
  for (int rank = 0; rank < world_size; ++rank) {
    const TimestepSampler sampler = SamplerFor(settings, rank, world_size, mode);
    for (int64_t i = 0; i < losses.numel(); ++i) {
      if (settings.group.interrupted()) return absl::CancelledError();
      const uint64_t step = settings.rounds + static_cast<uint64_t>(i);
      losses[i] += BatchLoss(model, task.Batch(batches++).first, sampler, step);
    }
  }
  return losses / world_size;
}

}  // namespace

absl::Status RunDenoise(const TaskSettings& settings) {
  TaskRun run(settings);
  ABSL_ASSIGN_OR_RETURN(DataTask task, DataTask::Start(settings, run));
  Group& group = run.group();
  const int ranks = group.world_size();
  Denoiser model(task.features());
  torch::optim::Adam adam(model.parameters(), settings.learning_rate);
  ABSL_ASSIGN_OR_RETURN(const auto optimizer,
                        DistributedOptimizer::Create(adam, model, group, run.entry().options));
  const Exchange& exchange = optimizer->exchange();
  if (!run.AlreadyFinished(exchange.round()) && run.entry().needs_metadata())
    ABSL_RETURN_IF_ERROR(optimizer->SetExportMetadata(task.data.standardisation.Metadata()));
  torch::manual_seed(SeededRandom(settings.seed, static_cast<uint64_t>(group.rank())).Next() +
                     exchange.round());
  const std::string& mode = settings.denoise.stratify;
  const TimestepSampler sampler = SamplerFor(settings, group.rank(), ranks, mode);
  const auto examples = run.entry().StepExamples(exchange.spec().recipe, settings.batch_size);
  // Guessing that there is no noise has a loss of 1.
  DivergenceWatch watch(1, run.entry().portion.site_share);
  while (exchange.round() < settings.rounds) {
    adam.param_groups()[0].options().set_lr(
        CosineRate(settings.learning_rate, exchange.round(), settings.rounds));
    adam.zero_grad();
    const torch::Tensor loss =
        BatchLoss(model, task.Batch(exchange.round()).first, sampler, exchange.round());
    loss.backward();
    group.Report(Measure::kLoss, loss.item<double>());
    watch.NoteStep(loss.item<double>());
    ABSL_RETURN_IF_ERROR(AsDivergence(optimizer->Step(examples).status()));
    ABSL_RETURN_IF_ERROR(run.NoteStep(exchange.round(), loss.item<double>()));
  }
  ABSL_ASSIGN_OR_RETURN(const torch::Tensor plain,
                        GlobalLosses(settings, ranks, task, model, "off"));
  ABSL_RETURN_IF_ERROR(watch.Judge({plain.mean().item<double>()}));
  ABSL_RETURN_IF_ERROR(optimizer->Conclude());
  ABSL_ASSIGN_OR_RETURN(const torch::Tensor stratified,
                        GlobalLosses(settings, ranks, task, model, mode == "off" ? "bands" : mode));
  return run.Finish({{"rounds", exchange.round()},
                     {"loss", plain.mean().item<double>()},
                     {"loss_stratified", stratified.mean().item<double>()},
                     {"loss_variance", plain.var().item<double>()},
                     {"loss_variance_stratified", stratified.var().item<double>()},
                     {"weights_sha256", exchange.WeightsSha256()}});
}

}  // namespace gradwire::app
