#include "common/base/random.h"
#include "gradwire/torch/optimizer.h"
#include "gradwire/torch/routing.h"
#include "torch/nn.h"
#include "torch/optim/adam.h"
#include "worker/app/tasks/data_task.h"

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

TimestepSampler SamplerFor(const TaskSettings& settings, const Group& group,
                           std::string_view mode) {
  const Stratification stratification = mode == "off"   ? Stratification::kOff
                                        : mode == "any" ? Stratification::kAnyRanks
                                                        : Stratification::kWholeBands;
  return TimestepSamplerFor(
             group, {.count = kTimesteps, .stratification = stratification, .seed = settings.seed})
      .value();
}

torch::Tensor StepLoss(DataTask& task, Denoiser& model, const TimestepSampler& sampler,
                       uint64_t step) {
  const torch::Tensor clean = task.Batch(step).first;
  return model.Loss(clean, DrawTimesteps(sampler, clean.size(0), step));
}

// The loss of many global batches, with the weights held still.
absl::StatusOr<torch::Tensor> GlobalLosses(const TaskSettings& settings, DataTask& task,
                                           Denoiser& model, std::string_view mode) {
  const torch::NoGradGuard no_gradients;
  const TimestepSampler sampler = SamplerFor(settings, *task.group, mode);
  const torch::Tensor losses = torch::empty(settings.denoise.variance_batches, torch::kDouble);
  for (int64_t i = 0; i < losses.numel(); ++i) {
    if (settings.group.interrupted()) return absl::CancelledError();
    losses[i] = StepLoss(task, model, sampler, settings.rounds + static_cast<uint64_t>(i));
  }
  return AllReduce(*task.group, losses);
}

}  // namespace

absl::Status RunDenoise(const TaskSettings& settings) {
  ABSL_ASSIGN_OR_RETURN(DataTask task, DataTask::Start(settings));
  Group& group = *task.group;
  Denoiser model(task.features());
  torch::optim::Adam adam(model.parameters(), settings.learning_rate);
  ABSL_ASSIGN_OR_RETURN(const auto optimizer,
                        DistributedOptimizer::Create(adam, model, group, {settings.compressor}));
  const Exchange& exchange = optimizer->exchange();
  torch::manual_seed(SeededRandom(settings.seed, static_cast<uint64_t>(group.rank())).Next());
  const std::string& mode = settings.denoise.stratify;
  const TimestepSampler sampler = SamplerFor(settings, group, mode);
  TaskProgress progress(settings, group);
  while (exchange.round() < settings.rounds) {
    adam.param_groups()[0].options().set_lr(
        CosineRate(settings.learning_rate, exchange.round(), settings.rounds));
    adam.zero_grad();
    const torch::Tensor loss = StepLoss(task, model, sampler, exchange.round());
    loss.backward();
    group.Report(Measure::kLoss, loss.item<double>());
    ABSL_RETURN_IF_ERROR(AsDivergence(optimizer->Step().status()));
    ABSL_RETURN_IF_ERROR(progress.Update(exchange.round(), loss.item<double>()));
  }
  ABSL_ASSIGN_OR_RETURN(const torch::Tensor plain, GlobalLosses(settings, task, model, "off"));
  ABSL_ASSIGN_OR_RETURN(const torch::Tensor stratified,
                        GlobalLosses(settings, task, model, mode == "off" ? "bands" : mode));
  return FinishTask(settings, group,
                    {{"rounds", exchange.round()},
                     {"loss", plain.mean().item<double>()},
                     {"loss_stratified", stratified.mean().item<double>()},
                     {"loss_variance", plain.var().item<double>()},
                     {"loss_variance_stratified", stratified.var().item<double>()},
                     {"weights_sha256", exchange.WeightsSha256()}});
}

}  // namespace gradwire::app
