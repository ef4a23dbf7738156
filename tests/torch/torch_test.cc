// The LibTorch API against a real server.
#include "absl/strings/str_cat.h"
#include "gradwire/torch/optimizer.h"
#include "tests/support/checks.h"
#include "tests/support/local_cluster.h"
#include "torch/nn.h"
#include "torch/optim.h"

namespace gradwire {
namespace {

namespace nn = torch::nn;
using torch::optim::SGD;
using torch::optim::SGDOptions;

// The same numbers on every thread, without a shared generator.
torch::Tensor Pattern(torch::IntArrayRef shape, double phase) {
  const torch::Tensor steps = torch::arange(c10::multiply_integers(shape), torch::kFloat);
  return (steps * steps * 0.37 + phase).sin().view(shape);
}

nn::Sequential SmallNet() {
  nn::Sequential net(nn::Linear(6, 8), nn::Tanh(), nn::Linear(8, 3));
  const torch::NoGradGuard no_gradients;
  for (torch::Tensor& parameter : net->parameters())
    parameter.copy_(Pattern(parameter.sizes(), 1) / 3);
  return net;
}

// Rows [begin, end) of a batch of 16.
torch::Tensor LossOn(nn::Sequential& net, int step, int64_t begin = 0, int64_t end = 16) {
  const auto dtype = net->parameters()[0].scalar_type();
  return torch::mse_loss(net->forward(Pattern({16, 6}, step).slice(0, begin, end).to(dtype)),
                         Pattern({16, 3}, -step).slice(0, begin, end).to(dtype));
}

torch::Tensor Flat(const nn::Module& model) {
  std::vector<torch::Tensor> parts;
  for (const torch::Tensor& parameter : model.parameters())
    parts.push_back(parameter.detach().reshape(-1));
  return torch::cat(parts).to(torch::kDouble);
}

struct Bag : nn::Module {
  using nn::Module::register_buffer;
  using nn::Module::register_parameter;
};

TEST(Torch, WithoutCompressionFourWorkersMatchOneProcessOnTheJoinedBatches) {
  const SGDOptions options = SGDOptions(0.1).momentum(0.9).weight_decay(0.01);
  nn::Sequential alone = SmallNet();
  SGD plain(alone->parameters(), options);
  for (int step = 0; step < 30; ++step) {
    plain.zero_grad();
    LossOn(alone, step).backward();
    plain.step();
  }
  LocalCluster().Run(4, [&](Group& group) {
    nn::Sequential net = SmallNet();
    SGD sgd(net->parameters(), options);
    auto optimizer =
        DistributedOptimizer::Create(sgd, *net, group, {.compressor = Dense()}).value();
    for (int step = 0; step < 30; ++step) {
      sgd.zero_grad();
      LossOn(net, step, 4L * group.rank(), 4L * group.rank() + 4).backward();
      ASSERT_OK(optimizer->Step());
    }
    EXPECT_TRUE(torch::allclose(Flat(*net), Flat(*alone), 0, 1e-5));
  });
}

TEST(Torch, LocalFrozenTensorsAreComparedAtJoiningAndNeverSentOrWritten) {
  LocalCluster().Run(1, [](Group& group) {
    Bag model;
    const torch::Tensor base = model.register_parameter("base", Pattern({50000}, 0), false);
    const torch::Tensor adapter = model.register_parameter("adapter", torch::zeros(4));
    SGD sgd({adapter}, 1);
    const TrainingOptions options = {.compressor = Dense(), .frozen = Frozen::kLocal};
    auto optimizer = DistributedOptimizer::Create(sgd, model, group, options).value();
    base.fill_(2);
    adapter.sum().backward();
    ASSERT_OK(optimizer->Step());
    EXPECT_TRUE(adapter.eq(-1).all().item<bool>());
    EXPECT_TRUE(base.eq(2).all().item<bool>());
    EXPECT_LT(group.stats().up.snapshot_bytes + group.stats().up.round_bytes, 1000);
    EXPECT_THAT(DistributedOptimizer::Create(sgd, model, group, options),
                FailsWith("frozen tensor \"base\" differs"));
  });
}

TEST(Torch, ATiedFrozenTensorIsComparedOnceAsInPython) {
  LocalCluster().Run(1, [](Group& group) {
    for (const bool tied : {false, true}) {
      Bag model;
      const torch::Tensor base = model.register_parameter("base", Pattern({8}, 0), false);
      if (tied) model.register_parameter("head", base, false);
      SGD sgd({model.register_parameter("adapter", torch::zeros(4))}, 1);
      EXPECT_OK(DistributedOptimizer::Create(sgd, model, group, {.frozen = Frozen::kLocal}));
    }
  });
}

TEST(Torch, TheLosslessModeEqualsPlainTrainingInAnyTypeAndStrides) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf, torch::kDouble}) {
    const auto make = [dtype] {
      nn::Sequential net = SmallNet();
      net->to(dtype);
      net->parameters()[0].set_data(net->parameters()[0].t().contiguous().t());
      net->parameters()[1].set_requires_grad(false);
      return net;
    };
    LocalCluster().Run(1, [&](Group& group) {
      nn::Sequential alone = make();
      nn::Sequential net = make();
      SGD plain(alone->parameters(), 0.1);
      SGD sgd(net->parameters(), 0.1);
      auto optimizer =
          DistributedOptimizer::Create(sgd, *net, group, {.compressor = Dense()}).value();
      for (int step = 0; step < 10; ++step) {
        plain.zero_grad();
        sgd.zero_grad();
        LossOn(alone, step).backward();
        LossOn(net, step).backward();
        plain.step();
        ASSERT_OK(optimizer->Step());
      }
      EXPECT_FALSE(net->parameters()[0].is_contiguous());
      EXPECT_TRUE(torch::allclose(Flat(*net), Flat(*alone), 0, 1e-12)) << dtype;
    });
  }
}

TEST(Torch, FusedStepsTrainAsTheOptimizersOwnDo) {
  LocalCluster().Run(2, [](Group& group) {
    // Weight decay needs the optimizer's own step.
    for (const double decay : {0.0, 0.1}) {
      std::vector<torch::Tensor> weights;
      for (const bool fused : {false, true}) {
        nn::Sequential net = SmallNet();
        SGD sgd(net->parameters(), SGDOptions(0.1).weight_decay(decay));
        const TrainingOptions options = {
            .compressor = Stc(0.2), .name = absl::StrCat("m", decay, fused), .fused = fused};
        auto optimizer = DistributedOptimizer::Create(sgd, *net, group, options).value();
        for (int step = 0; step < 10; ++step) {
          sgd.zero_grad();
          LossOn(net, step, 8L * group.rank(), 8L * group.rank() + 8).backward();
          ASSERT_OK(optimizer->Step());
        }
        weights.push_back(Flat(*net));
      }
      EXPECT_TRUE(torch::allclose(weights[0], weights[1], 0, decay == 0 ? 1e-6 : 0));
      EXPECT_FALSE(torch::allclose(weights[1], Flat(*SmallNet()), 0, 1e-2));
    }
  });
}

// DGC as the paper has it, on one weight vector with gradient `slope` + `decay` * weights.
torch::Tensor PaperDgc(torch::Tensor weights, const torch::Tensor& slope, double decay) {
  torch::Tensor u = torch::zeros_like(weights);
  torch::Tensor v = torch::zeros_like(weights);
  for (int step = 0; step < 20; ++step) {
    u = 0.9 * u + slope + decay * weights;
    v += u;
    const torch::Tensor sent = torch::zeros_like(v).index_fill(0, std::get<1>(v.abs().topk(4)), 1);
    weights = weights - 0.01 * v * sent;
    u *= 1 - sent;
    v *= 1 - sent;
  }
  return weights;
}

TEST(Torch, DgcAppliesMomentumOnceWithWeightDecayInsideIt) {
  for (const bool in_optimizer : {true, false}) {
    LocalCluster().Run(1, [&](Group& group) {
      Bag model;
      const torch::Tensor weights = model.register_parameter("w", Pattern({40}, 1));
      SGD sgd({weights}, SGDOptions(0.01).momentum(in_optimizer ? 0.9 : 0).weight_decay(0.5));
      const Compressor dgc = {
          .method = Method::kDgc, .density = 0.1, .momentum = in_optimizer ? 0 : 0.9};
      auto optimizer = DistributedOptimizer::Create(sgd, model, group, {.compressor = dgc}).value();
      for (int step = 0; step < 20; ++step) {
        sgd.zero_grad();
        (weights * Pattern({40}, 2)).sum().backward();
        ASSERT_OK(optimizer->Step());
      }
      EXPECT_TRUE(
          torch::allclose(weights, PaperDgc(Pattern({40}, 1), Pattern({40}, 2), 0.5), 0, 1e-4));
    });
  }
}

TEST(Torch, MomentumInBothTheCompressorAndTheOptimizerIsRefused) {
  LocalCluster().Run(1, [](Group& group) {
    nn::Sequential net = SmallNet();
    const TrainingOptions options = {
        .compressor = Compressor{.method = Method::kDgc, .density = 0.1, .momentum = 0.9}};
    SGD sgd(net->parameters(), SGDOptions(0.1).momentum(0.5));
    torch::optim::Adam adam(net->parameters());
    EXPECT_THAT(DistributedOptimizer::Create(sgd, *net, group, options),
                FailsWith("applied twice"));
    EXPECT_THAT(DistributedOptimizer::Create(adam, *net, group, options),
                FailsWith("applied twice"));
  });
}

TEST(Torch, AParameterThatNoRankUsedKeepsItsBits) {
  for (const Compressor& compressor : {Dense(), Dgc(0.1), Stc(0.1), SignSgd()}) {
    LocalCluster().Run(2, [&](Group& group) {
      Bag model;
      const torch::Tensor used = model.register_parameter("used", Pattern({20}, 1));
      const torch::Tensor dropped = model.register_parameter("dropped", Pattern({20}, 2));
      SGD sgd(model.parameters(), SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
      auto optimizer =
          DistributedOptimizer::Create(sgd, model, group, {.compressor = compressor}).value();
      torch::Tensor after_first;
      for (int step = 0; step < 4; ++step) {
        sgd.zero_grad();
        (step == 0 ? used * dropped : used * used).sum().backward();
        ASSERT_OK(optimizer->Step());
        if (step == 0) after_first = dropped.detach().clone();
      }
      EXPECT_TRUE(dropped.equal(after_first));
      EXPECT_FALSE(used.equal(Pattern({20}, 1)));
    });
  }
}

TEST(Torch, BuffersAreAveragedWholeAndTiedParametersTravelOnce) {
  LocalCluster().Run(2, [](Group& group) {
    Bag model;
    const torch::Tensor weights = model.register_parameter("w", Pattern({20}, 1));
    model.register_parameter("tied", weights);
    const torch::Tensor mean = model.register_buffer("mean", torch::zeros(20));
    const torch::Tensor count =
        model.register_buffer("count", torch::full({}, 1 << 30, torch::kInt));
    model.register_buffer("mask", torch::full({2}, -INFINITY));
    model.register_buffer("positions", torch::arange(3).expand({2, 3}));
    SGD sgd({weights}, 0.1);
    auto optimizer =
        DistributedOptimizer::Create(sgd, model, group, {.compressor = Stc(0.05)}).value();
    EXPECT_EQ(optimizer->exchange().spec().layout.size(), 4);
    mean.add_(torch::arange(20) * group.rank());
    count.add_(1 + 2 * group.rank());
    ASSERT_OK(optimizer->Step());
    EXPECT_TRUE(mean.equal(torch::arange(20) / 2));
    EXPECT_EQ(count.item<int>(), (1 << 30) + 1);
  });
}

TEST(Torch, SparseEmbeddingGradientsGiveTheRightMean) {
  LocalCluster().Run(2, [](Group& group) {
    nn::Embedding table(nn::EmbeddingOptions(3, 1).sparse(true)._weight(torch::zeros({3, 1})));
    SGD sgd(table->parameters(), 1);
    auto optimizer =
        DistributedOptimizer::Create(sgd, *table, group, {.compressor = Dense()}).value();
    table(torch::tensor({0, 1 + group.rank()})).sum().backward();
    ASSERT_OK(optimizer->Step());
    EXPECT_TRUE(table->weight.view(-1).equal(torch::tensor({-1.0F, -0.5F, -0.5F})));
  });
}

TEST(Torch, AccumulationClippingAndLocalStepsMakeOneExchangeARound) {
  LocalCluster().Run(2, [](Group& group) {
    nn::Sequential net = SmallNet();
    SGD sgd(net->parameters(), 0.1);
    auto optimizer = DistributedOptimizer::Create(sgd, *net, group, {.local_steps = 3}).value();
    for (int step = 1; step <= 6; ++step) {
      sgd.zero_grad();
      for (int pass = 0; pass < 3; ++pass) LossOn(net, pass + group.rank()).backward();
      nn::utils::clip_grad_norm_(net->parameters(), 0.1);
      EXPECT_EQ(optimizer->Step().value().has_value(), step % 3 == 0);
    }
    EXPECT_EQ(group.stats().rounds, 2);
    EXPECT_TRUE(AllReduce(group, Flat(*net)).value().equal(Flat(*net)));
  });
}

TEST(Torch, UnderAutoRanksLearnAndFinishWithTheSameWeightsAfterUnequalSteps) {
  // These steps are so short that all of them would fit into one slice of the scheduler. A
  // round sends one entry of each tensor, so the run needs dozens even at its longest lag.
  for (const Auto recipe : {Auto{.max_lag_steps = 16}, Auto{.ratio = 2}}) {
    LocalCluster().Run(2, [&](Group& group) {
      nn::Sequential net = SmallNet();
      torch::optim::AdamW adamw(net->parameters(), 0.02);
      const auto before = LossOn(net, 0).item<double>();
      auto optimizer = DistributedOptimizer::Create(adamw, *net, group, {.recipe = recipe}).value();
      for (int step = 0; step < 400 + 7 * group.rank(); ++step) {
        adamw.zero_grad();
        LossOn(net, 0).backward();
        ASSERT_OK(optimizer->Step());
      }
      ASSERT_OK(optimizer->Finish());
      EXPECT_LT(optimizer->plan().value().residual_decay, 1);
      EXPECT_LT(LossOn(net, 0).item<double>(), before / 2);
      EXPECT_TRUE(AllReduce(group, Flat(*net)).value().equal(Flat(*net)));
    });
  }
}

TEST(Torch, ANonFiniteUpdateIsAnErrorThatHoldsNobodyUpAndChangesNoWeights) {
  LocalCluster().Run(2, [](Group& group) {
    nn::Sequential net = SmallNet();
    SGD sgd(net->parameters(), 0.1);
    auto optimizer =
        DistributedOptimizer::Create(sgd, *net, group, {.compressor = Stc(0.0025)}).value();
    (LossOn(net, 0) * (group.rank() == 1 ? INFINITY : 1)).backward();
    const auto outcome = optimizer->Step();
    if (group.rank() == 1) {
      EXPECT_THAT(outcome, FailsWith("tensor \"0.weight\": a value is not finite"));
    } else {
      EXPECT_THAT(outcome.value().value().skip_reason.value_or(""), HasSubstr("rank 1"));
    }
    EXPECT_TRUE(Flat(*net).equal(Flat(*SmallNet())));
  });
}

}  // namespace
}  // namespace gradwire
