#include "worker/app/train/models.h"

#include <cmath>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "common/base/errors.h"
#include "torch/nn.h"

namespace gradwire::app {
namespace {

namespace nn = torch::nn;

// Linear layers with ReLU between them, named fc1, fc2 and so on.
class Perceptron : public Classifier {
 public:
  explicit Perceptron(const std::vector<int64_t>& widths) {
    for (size_t i = 1; i < widths.size(); ++i) {
      layers_.push_back(
          register_module(absl::StrCat("fc", i), nn::Linear(widths[i - 1], widths[i])));
    }
  }

  torch::Tensor Forward(const torch::Tensor& inputs) override {
    torch::Tensor x = layers_[0](inputs);
    for (size_t i = 1; i < layers_.size(); ++i) x = layers_[i](torch::relu(x));
    return x;
  }

 private:
  std::vector<nn::Linear> layers_;
};

class ConvNet : public Classifier {
 public:
  // `shape` is height and width, with any channels before them or, if there are up to four, after.
  ConvNet(std::vector<int64_t> shape, int64_t classes) : shape_(std::move(shape)) {
    if (shape_.size() == 2) shape_.insert(shape_.begin(), 1);
    channels_last_ = shape_[2] <= 4 && shape_[0] > 4;
    const int64_t channels = shape_[channels_last_ ? 2 : 0];
    const int64_t pooled = (shape_[1] + 3) / 4 * ((shape_[channels_last_ ? 0 : 2] + 3) / 4);
    conv1_ = register_module("conv1", nn::Conv2d(nn::Conv2dOptions(channels, 16, 5).padding(2)));
    conv2_ = register_module("conv2", nn::Conv2d(nn::Conv2dOptions(16, 32, 5).padding(2)));
    fc1_ = register_module("fc1", nn::Linear(32 * pooled, 128));
    fc2_ = register_module("fc2", nn::Linear(128, classes));
  }

  torch::Tensor Forward(const torch::Tensor& inputs) override {
    const auto pool = [](const torch::Tensor& x) {
      return torch::relu(torch::max_pool2d(x, 2, 2, 0, 1, /*ceil_mode=*/true));
    };
    torch::Tensor x = inputs.view({-1, shape_[0], shape_[1], shape_[2]});
    if (channels_last_) x = x.permute({0, 3, 1, 2});
    x = pool(conv2_(pool(conv1_(x.contiguous(torch::MemoryFormat::ChannelsLast)))));
    return fc2_(torch::relu(fc1_(x.flatten(1))));
  }

 private:
  std::vector<int64_t> shape_;
  bool channels_last_;
  nn::Conv2d conv1_ = nullptr;
  nn::Conv2d conv2_ = nullptr;
  nn::Linear fc1_ = nullptr;
  nn::Linear fc2_ = nullptr;
};

// Two layers of 128 units that read an example one row at a time.
class RowLstm : public Classifier {
 public:
  RowLstm(int64_t row_size, int64_t classes)
      : row_size_(row_size),
        lstm_(register_module(
            "lstm", nn::LSTM(nn::LSTMOptions(row_size, 128).num_layers(2).batch_first(true)))),
        fc_(register_module("fc", nn::Linear(128, classes))) {}

  torch::Tensor Forward(const torch::Tensor& inputs) override {
    return fc_(std::get<0>(lstm_(inputs.view({inputs.size(0), -1, row_size_}))).select(1, -1));
  }

 private:
  int64_t row_size_;
  nn::LSTM lstm_;
  nn::Linear fc_;
};

bool ReadsImages(std::string_view name) { return name == "cnn" || name == "lstm"; }

// Square images often come flattened, or with an axis for their one channel.
std::vector<int64_t> ImageShape(const Examples& examples) {
  std::vector<int64_t> shape(examples.example_shape().begin(), examples.example_shape().end());
  const int64_t side = std::llround(std::sqrt(examples.features()));
  if (shape.size() == 1 && side * side == shape[0]) shape = {side, side};
  if (shape.size() == 3 && shape[0] == 1) shape.erase(shape.begin());
  if (shape.size() == 3 && shape[2] == 1) shape.pop_back();
  return shape;
}

}  // namespace

absl::StatusOr<Dataset> LoadDatasetFor(std::string_view name, const std::string& folder) {
  if (!ReadsImages(name)) return LoadDataset(folder, Scaling::kByColumn);
  ABSL_ASSIGN_OR_RETURN(Dataset data, LoadDataset(folder, Scaling::kWhole));
  if (const auto shape = ImageShape(data.train); shape.size() != 2 && shape.size() != 3) {
    return Refused("the model ", name, " needs examples with rows and columns, not of shape [",
                   absl::StrJoin(shape, ", "), "]");
  }
  return data;
}

std::shared_ptr<Classifier> MakeClassifier(std::string_view name, const Dataset& data,
                                           std::vector<int64_t> hidden) {
  const auto features = static_cast<int64_t>(data.train.features());
  if (name == "cnn") return std::make_shared<ConvNet>(ImageShape(data.train), data.classes);
  if (name == "lstm")
    return std::make_shared<RowLstm>(features / ImageShape(data.train)[0], data.classes);
  if (name == "logistic") hidden.clear();
  hidden.insert(hidden.begin(), features);
  hidden.push_back(data.classes);
  return std::make_shared<Perceptron>(hidden);
}

}  // namespace gradwire::app
