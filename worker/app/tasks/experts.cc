#include "absl/strings/str_cat.h"
#include "common/sinkhorn/route.h"
#include "gradwire/torch/optimizer.h"
#include "gradwire/torch/routing.h"
#include "torch/nn.h"
#include "torch/optim/sgd.h"
#include "worker/app/tasks/data_task.h"
#include "worker/client/session/group_access.h"

namespace gradwire::app {
namespace {

// A shared layer, then a router that sends each example to k small classifiers.
class Mixture : public torch::nn::Module {
 public:
  Mixture(const TaskSettings& settings, int64_t features, int64_t classes)
      : balance_(settings.experts.balance),
        options_{settings.experts.k,
                 settings.experts.capacity_factor,
                 {.tolerance = 1e-2, .max_sweeps = 100}},
        classes_(classes),
        trunk_(register_module("trunk", torch::nn::Linear(features, 128))),
        router_(register_module("router", torch::nn::Linear(128, settings.experts.count))) {
    for (int64_t i = 0; i < settings.experts.count; ++i) {
      experts_.push_back(
          register_module(absl::StrCat("expert", i),
                          torch::nn::Sequential(torch::nn::Linear(128, 64), torch::nn::ReLU(),
                                                torch::nn::Linear(64, classes))));
    }
  }

  struct Output {
    torch::Tensor logits;
    torch::Tensor loads;  // This rank's examples, by expert.
  };

  // Balances over `group`, or within this batch if that is null.
  absl::StatusOr<Output> Forward(const torch::Tensor& inputs, Group* group) {
    const torch::Tensor hidden = torch::relu(trunk_(inputs));
    ABSL_ASSIGN_OR_RETURN(const Routed routed, Choose(router_(hidden), group));
    Output output = {torch::zeros({inputs.size(0), classes_}), torch::zeros(std::ssize(experts_))};
    for (int64_t i = 0; i < std::ssize(experts_); ++i) {
      const torch::Tensor chosen = routed.experts == i;
      const torch::Tensor rows = chosen.any(1).nonzero().squeeze(1);
      output.loads[i] = rows.numel();
      if (rows.numel() == 0) continue;
      const torch::Tensor gates = routed.gates.masked_select(chosen).unsqueeze(1);
      output.logits = output.logits.index_add(
          0, rows, gates * experts_[i]->forward(hidden.index_select(0, rows)));
    }
    return output;
  }

 private:
  absl::StatusOr<Routed> Choose(const torch::Tensor& scores, Group* group) {
    if (!balance_) {
      const torch::Tensor best = std::get<1>(scores.topk(options_.k, 1));
      return Routed{best, (options_.k == 1 ? scores.sigmoid() : scores.softmax(1)).gather(1, best)};
    }
    ABSL_ASSIGN_OR_RETURN(Routed routed, Route(scores, group, options_));
    if (group != nullptr) options_.balance.start = routed.outcome.scalings;
    return routed;
  }

  bool balance_;
  RouteOptions options_;
  int64_t classes_;
  torch::nn::Linear trunk_;
  torch::nn::Linear router_;
  std::vector<torch::nn::Sequential> experts_;
};

}  // namespace

absl::Status RunExperts(const TaskSettings& settings) {
  ABSL_RETURN_IF_ERROR(sinkhorn::CheckRouteOptions({settings.experts.k},
                                                   static_cast<size_t>(settings.experts.count)));
  ABSL_ASSIGN_OR_RETURN(DataTask task, DataTask::Start(settings));
  Group& group = *task.group;
  Mixture model(settings, task.features(), task.data.classes);
  torch::optim::SGD sgd(model.parameters(), settings.learning_rate);
  ABSL_ASSIGN_OR_RETURN(const auto optimizer,
                        DistributedOptimizer::Create(sgd, model, group, {settings.compressor}));
  const Exchange& exchange = optimizer->exchange();
  TaskProgress progress(settings, group);
  std::vector<double> imbalances;
  while (exchange.round() < settings.rounds) {
    const auto [inputs, labels] = task.Batch(exchange.round());
    sgd.param_groups()[0].options().set_lr(
        CosineRate(settings.learning_rate, exchange.round(), settings.rounds));
    sgd.zero_grad();
    const auto output = model.Forward(inputs, &group);
    ABSL_RETURN_IF_ERROR(AsDivergence(output.status()));
    const torch::Tensor loss = torch::cross_entropy_loss(output->logits, labels);
    // With too little capacity, all of a rank's examples may have been dropped.
    if (loss.requires_grad()) loss.backward();
    ReportBatch(group, loss, output->logits, labels);
    ABSL_RETURN_IF_ERROR(AsDivergence(optimizer->Step().status()));
    // Counted from the dispatch itself, in the same way with and without balancing.
    ABSL_ASSIGN_OR_RETURN(const torch::Tensor loads, AllReduce(group, output->loads));
    imbalances.push_back((loads.max() / loads.mean()).item<double>());
    if (!settings.experts.balance)
      client::GroupAccess::ReportLoadImbalance(&group, imbalances.back());
    ABSL_RETURN_IF_ERROR(progress.Update(exchange.round(), loss.item<double>()));
  }
  const TestScore score = Test(
      task.data, [&](const auto& inputs) { return model.Forward(inputs, nullptr).value().logits; });
  TaskResults results = {{"rounds", exchange.round()},
                         {"test_accuracy", score.accuracy},
                         {"weights_sha256", exchange.WeightsSha256()}};
  if (!imbalances.empty()) {
    results.emplace_back("load_imbalance", torch::tensor(imbalances).mean().item<double>());
  }
  return FinishTask(settings, group, results);
}

}  // namespace gradwire::app
