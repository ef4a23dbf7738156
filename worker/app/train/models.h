// The classifiers that `gradwire-worker train` offers.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "torch/nn/module.h"
#include "worker/app/data/dataset.h"

namespace gradwire::app {

class Classifier : public torch::nn::Module {
 public:
  // From a batch of flattened examples to a logit for each class.
  virtual torch::Tensor Forward(const torch::Tensor& inputs) = 0;
};

// Reads the data for the model `name`, which is logistic, mlp, cnn or lstm. Refuses examples of a
// shape that the model cannot read.
absl::StatusOr<Dataset> LoadDatasetFor(std::string_view name, const std::string& folder);

// For data that LoadDatasetFor has read. `hidden` has the widths of mlp's hidden layers.
std::shared_ptr<Classifier> MakeClassifier(std::string_view name, const Dataset& data,
                                           std::vector<int64_t> hidden = {256, 128});

}  // namespace gradwire::app
