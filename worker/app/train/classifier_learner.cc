// SGD on a classifier.
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "torch/optim/sgd.h"
#include "worker/app/train/learner.h"
#include "worker/app/train/models.h"

namespace gradwire::app {
namespace {

class ClassifierLearner : public Learner {
 public:
  explicit ClassifierLearner(Dataset data) : data_(std::move(data)) {}

  SiteData DescribeData() const override { return data_.Describe(); }

  absl::Status Prepare(const TrainSettings& settings,
                       const std::optional<Census>& census) override {
    ABSL_RETURN_IF_ERROR(data_.Adopt(census));
    model_ = MakeClassifier(settings.model, data_, settings.hidden);
    sgd_ = std::make_unique<torch::optim::SGD>(model_->parameters(),
                                               torch::optim::SGDOptions(settings.learning_rate)
                                                   .momentum(settings.momentum)
                                                   .weight_decay(settings.weight_decay));
    return absl::OkStatus();
  }

  std::shared_ptr<torch::nn::Module> model() const override { return model_; }
  torch::optim::Optimizer& optimizer() override { return *sgd_; }
  std::span<const int64_t> labels() const override { return data_.train.labels; }
  int64_t classes() const override { return data_.classes; }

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

  Fit FinalFit() override {
    return MeasureFit(data_, [&](const auto& inputs) { return model_->Forward(inputs); });
  }

  std::map<std::string, std::string> Metadata() const override {
    return data_.standardisation.Metadata();
  }

 private:
  Dataset data_;
  std::shared_ptr<Classifier> model_;
  std::unique_ptr<torch::optim::SGD> sgd_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Learner>> MakeClassifierLearner(const TrainSettings& settings) {
  ABSL_ASSIGN_OR_RETURN(Dataset data, LoadDatasetFor(settings.model, settings.data));
  if (settings.classes != 0 && settings.classes < data.classes) {
    return Invalid("--classes is ", settings.classes, " but the data has ", data.classes);
  }
  data.classes = std::max(settings.classes, data.classes);
  return std::make_unique<ClassifierLearner>(std::move(data));
}

}  // namespace gradwire::app
