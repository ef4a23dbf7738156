// The classifiers that `gradwire-worker train` offers.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "torch/nn/module.h"

namespace gradwire::app {

class Classifier : public torch::nn::Module {
 public:
  // From a batch of flattened examples to a logit for each class.
  virtual torch::Tensor Forward(const torch::Tensor& inputs) = 0;
};

// `name` is logistic, mlp, cnn or lstm. Refuses examples of a shape that the model cannot read.
// `hidden` has the widths of mlp's hidden layers.
absl::StatusOr<std::shared_ptr<Classifier>> MakeClassifier(
    std::string_view name, std::span<const int64_t> example_shape, int64_t classes,
    std::vector<int64_t> hidden = {256, 128});

}  // namespace gradwire::app
