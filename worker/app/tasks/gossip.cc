#include "gradwire/neighbor_mixer.h"
#include "torch/optim/sgd.h"
#include "worker/app/tasks/data_task.h"
#include "worker/app/train/models.h"

namespace gradwire::app {
namespace {

// Makes the model's parameters views of one vector, which is then mixed in place.
torch::Tensor FlattenInPlace(const torch::nn::Module& model) {
  const torch::NoGradGuard no_gradients;
  std::vector<torch::Tensor> parts;
  for (const torch::Tensor& parameter : model.parameters()) parts.push_back(parameter.flatten());
  torch::Tensor flat = torch::cat(parts);
  int64_t offset = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    parameter.set_data(flat.narrow(0, offset, parameter.numel()).view(parameter.sizes()));
    offset += parameter.numel();
  }
  return flat;
}

}  // namespace

absl::Status RunGossip(const TaskSettings& settings) {
  ABSL_ASSIGN_OR_RETURN(DataTask task, DataTask::Start(settings));
  Group& group = *task.group;
  ABSL_ASSIGN_OR_RETURN(
      const auto model,
      MakeClassifier(settings.gossip.model, task.data.train.example_shape(), task.data.classes));
  const torch::Tensor flat = FlattenInPlace(*model);
  const MutableTensorView weights = {flat.data_ptr(), static_cast<size_t>(flat.numel())};
  ABSL_RETURN_IF_ERROR(SetGraph(settings, group));
  std::unique_ptr<NeighborMixer> mixer;
  if (settings.compressor.method != Method::kNone) {
    ABSL_ASSIGN_OR_RETURN(mixer, NeighborMixer::Create(group, weights, settings.compressor,
                                                       settings.gossip.mix_rate));
  }
  torch::optim::SGD sgd(
      model->parameters(),
      torch::optim::SGDOptions(settings.learning_rate).momentum(settings.gossip.momentum));
  TaskProgress progress(settings, group);
  for (uint64_t step = 0; step < settings.rounds; ++step) {
    const auto [inputs, labels] = task.Batch(step);
    sgd.param_groups()[0].options().set_lr(
        CosineRate(settings.learning_rate, step, settings.rounds));
    sgd.zero_grad();
    const torch::Tensor logits = model->Forward(inputs);
    const torch::Tensor loss = torch::cross_entropy_loss(logits, labels);
    loss.backward();
    sgd.step();
    ReportBatch(group, loss, logits, labels);
    ABSL_RETURN_IF_ERROR(
        AsDivergence(mixer ? mixer->Mix(weights) : group.NeighborAllReduce(weights, flat.sizes())));
    ABSL_RETURN_IF_ERROR(progress.Update(step + 1, loss.item<double>()));
  }
  const TestScore score =
      Test(task.data, [&](const auto& inputs) { return model->Forward(inputs); });
  return FinishTask(
      settings, group,
      {{"rounds", settings.rounds}, {"test_accuracy", score.accuracy}, {"test_loss", score.loss}});
}

}  // namespace gradwire::app
