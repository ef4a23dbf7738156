// SGD on a classifier.
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "common/base/errors.h"
#include "torch/optim/sgd.h"
#include "worker/app/train/learner.h"
#include "worker/app/train/models.h"

namespace gradwire::app {
namespace {

class ClassifierLearner : public Learner {
 public:
  ClassifierLearner(const TrainSettings& settings, Dataset data, std::shared_ptr<Classifier> model)
      : data_(std::move(data)),
        model_(std::move(model)),
        sgd_(model_->parameters(), torch::optim::SGDOptions(settings.learning_rate)
                                       .momentum(settings.momentum)
                                       .weight_decay(settings.weight_decay)) {}

  std::shared_ptr<torch::nn::Module> model() const override { return model_; }
  torch::optim::Optimizer& optimizer() override { return sgd_; }
  std::span<const int64_t> labels() const override { return data_.train.labels; }

  double Backward(std::span<const uint32_t> examples, Group& group) override {
    const auto [inputs, labels] = LoadBatch(data_, data_.train, examples);
    const torch::Tensor logits = model_->Forward(inputs);
    const torch::Tensor loss = torch::cross_entropy_loss(logits, labels);
    loss.backward();
    ReportBatch(group, loss, logits, labels);
    return loss.item<double>();
  }

  TestScore Score() override {
    return Test(data_, [&](const auto& inputs) { return model_->Forward(inputs); });
  }

  std::map<std::string, std::string> Metadata() const override {
    return {{"input_mean", absl::StrFormat("%.9g", data_.mean)},
            {"input_deviation", absl::StrFormat("%.9g", data_.deviation)}};
  }

 private:
  Dataset data_;
  std::shared_ptr<Classifier> model_;
  torch::optim::SGD sgd_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Learner>> MakeClassifierLearner(const TrainSettings& settings) {
  ABSL_ASSIGN_OR_RETURN(Dataset data, LoadDataset(settings.data));
  if (settings.classes != 0 && settings.classes < data.classes) {
    return Invalid("--classes is ", settings.classes, " but the data has ", data.classes);
  }
  ABSL_ASSIGN_OR_RETURN(auto model,
                        MakeClassifier(settings.model, data.train.example_shape(),
                                       std::max(settings.classes, data.classes), settings.hidden));
  return std::make_unique<ClassifierLearner>(settings, std::move(data), std::move(model));
}

}  // namespace gradwire::app
