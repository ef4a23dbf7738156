// The LibTorch layers over replay, routing, timesteps and neighbours.
#include "ATen/CPUGeneratorImpl.h"
#include "gradwire/torch/neighbors.h"
#include "gradwire/torch/replay.h"
#include "gradwire/torch/routing.h"
#include "tests/support/checks.h"
#include "tests/support/local_cluster.h"
#include "torch/autograd.h"
#include "torch/types.h"

namespace gradwire {
namespace {

TEST(TorchReplay, TensorsListsAndTextComeBackTrimmedAndCollated) {
  LocalCluster().Run(1, [](Group& group) {
    const auto buffer = ReplayBuffer::Open(group, "table").value();
    const at::Tensor tokens = torch::tensor({{0, 0, 7}, {0, 8, 9}});
    const at::Tensor patches = torch::arange(6, torch::kBFloat16).view({2, 3}).t();
    Batch batch = {
        {{"sequences", tokens}, {"attention_mask", tokens != 0}, {"pixel_values", patches}},
        {{"image_grid_thws", {torch::tensor({1, 1, 2}), torch::tensor({1, 1, 1})}}},
        {{"reward", torch::tensor({0.5, 1.5})}}};
    batch.other.fields["labels"] = experience::List{std::string("a"), std::string("b")};
    ASSERT_OK(Append(*buffer, batch));
    const std::array items = {ToBatch(buffer->At(0).value()), ToBatch(buffer->At(-1).value())};
    const Batch joined = Collate(*buffer, items).value();
    EXPECT_TRUE(joined.tensors.at("sequences").equal(tokens.slice(1, 1)));
    EXPECT_TRUE(joined.tensors.at("pixel_values").equal(patches));
    EXPECT_TRUE(joined.info.at("reward").equal(batch.info.at("reward")));
    EXPECT_EQ(*items[1].other.fields.at("labels").As<std::string>(), "b");
    batch.tensors["sequences"] = tokens.to(torch::kInt);
    EXPECT_THAT(Append(*buffer, batch), FailsWith("sequences has dtype int32"));
  });
}

TEST(TorchRouting, GradientsOverAGroupMatchFiniteDifferences) {
  const at::Tensor logits = torch::arange(24, torch::kDouble).square().sin().view({8, 3});
  const at::Tensor nudge = 1e-6 * logits.roll(5);
  const BalanceOptions exact = {.tolerance = 1e-13};
  const auto objective = [&](const at::Tensor& rows, const at::Tensor& weights, Group* group) {
    return (LogSinkhorn(rows, group, exact).value().tensor * weights).sum() +
           Route(rows, group, {2, 1, exact}).value().gates.square().sum();
  };
  const at::Tensor change =
      objective(logits + nudge, logits, nullptr) - objective(logits - nudge, logits, nullptr);
  const at::Tensor gradient = torch::empty_like(logits);
  const at::Tensor balanced = 8 * LogSinkhorn(logits, nullptr, exact).value().tensor.exp();
  LocalCluster().Run(2, [&](Group& group) {
    const auto mine = [&](const at::Tensor& all) { return all.narrow(0, 4L * group.rank(), 4); };
    const at::Tensor rows = mine(logits).clone().requires_grad_();
    mine(gradient).copy_(torch::autograd::grad({objective(rows, mine(logits), &group)}, {rows})[0]);
    SinkhornBalanceLoss(rows, &group, exact).value().tensor.backward();
    EXPECT_TRUE(torch::allclose(rows.grad(), mine(logits.softmax(1) - balanced) / 4));
    EXPECT_THAT(Route(group.rank() == 0 ? rows : rows.sum(), &group),
                FailsWith("rank 1: the logits"));
  });
  EXPECT_NEAR((gradient * nudge).sum().item<double>(), change.item<double>() / 2, 1e-10);
}

TEST(TorchTimesteps, TheBandComesFromTheGroupAndTheDrawsFromTheGenerator) {
  LocalCluster().Run(2, [](Group& group) {
    const TimestepSampler sampler =
        TimestepSamplerFor(group, {.count = 10, .stratification = Stratification::kWholeBands})
            .value();
    const auto draw = [&](uint64_t seed) {
      return DrawTimesteps(sampler, 200, at::detail::createCPUGenerator(seed));
    };
    EXPECT_TRUE(draw(1).equal(draw(1)) && !draw(1).equal(draw(2)));
    EXPECT_EQ(DrawTimesteps(sampler, 200, 0).min().item<int>(), 5 * group.rank());
  });
}

TEST(TorchNeighbors, AveragesMixersAndExactDiffusionReachTheMean) {
  LocalCluster().Run(3, [](Group& group) {
    const at::Tensor own = torch::full({2, 2}, group.rank(), torch::kDouble);
    const at::Tensor mean = torch::ones_like(own);
    ASSERT_OK(group.SetTopology(topology::Graph::Ring(3).value()));
    EXPECT_TRUE(torch::allclose(NeighborAllReduce(group, own.t()).value(), mean));
    const auto mixer = CreateNeighborMixer(group, mean, Dense(), 1).value();
    EXPECT_TRUE(torch::allclose(Mix(*mixer, own).value(), mean));
    const auto gradient = [&](const at::Tensor& weights) { return weights - own; };
    const Diffused end =
        Diffuse(group, gradient, own, {.step_size = 0.5, .steps = 60, .optimum = {1, 1, 1, 1}})
            .value();
    EXPECT_TRUE(torch::allclose(end.weights, mean));
    EXPECT_LT(end.distances.back(), 1e-8);
  });
}

}  // namespace
}  // namespace gradwire
