// A user's LibTorch program, built against the installed package: it fits y = 3x.
#include <iostream>

#include "gradwire/torch/optimizer.h"
#include "torch/nn/modules/linear.h"
#include "torch/optim/sgd.h"

int main() {
  torch::nn::Linear model(torch::nn::LinearOptions(1, 1).bias(false));
  torch::optim::SGD sgd(model->parameters(), 0.1);

  auto group = gradwire::Group::Connect({.job = "consumer"}).value();
  auto optimizer = gradwire::DistributedOptimizer::Create(sgd, *model, *group,
                                                          {.compressor = gradwire::Stc(0.0025)})
                       .value();
  for (int step = 0; step < 100; ++step) {
    const torch::Tensor inputs = torch::randn({16, 1});
    sgd.zero_grad();
    torch::mse_loss(model(inputs), 3 * inputs).backward();
    optimizer->Step().value();
  }
  std::cout << model->weight.item<float>() << " " << optimizer->exchange().WeightsSha256() << "\n";
}
