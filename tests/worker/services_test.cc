// The clients of the services beside the exchange, and overlap, against a real server. The Python
// tests cover their behaviour in full; these put their threads and memory under the sanitizers.
#include <latch>

#include "common/experience/item_format.h"
#include "common/sinkhorn/gradients.h"
#include "common/sinkhorn/route.h"
#include "gradwire/neighbor_mixer.h"
#include "gradwire/replay.h"
#include "gradwire/timesteps.h"
#include "tests/support/checks.h"
#include "tests/support/local_cluster.h"
#include "tests/support/tensors.h"
#include "worker/client/replay/table_client.h"
#include "worker/client/session/group_access.h"

namespace gradwire {
namespace {

experience::Experience OneRow(const Values& values) {
  const experience::Array row = {experience::ElementType::kFloat32,
                                 {1, std::ssize(values)},
                                 reinterpret_cast<const char*>(values.data())};
  return {{{"sequences", row}, {"advantages", row}}, {}};
}

TEST(Replay, ThreadsAppendSampleAndNormaliseWhileTheServerRestarts) {
  const ScratchFolder state;
  LocalCluster cluster({.state_dir = state.path(), .durability = "process"});
  const auto group = cluster.Join(0, 1);
  const auto buffer = ReplayBuffer::Open(*group, "table", {2, 5}).value();
  std::latch begun(3);
  {
    std::vector<std::jthread> threads;
    for (size_t thread = 0; thread < 3; ++thread) {
      threads.emplace_back([&, thread] {
        for (size_t i = 0; i < 8; ++i) {
          EXPECT_OK(buffer->Append(OneRow(Gaussian(10'000 * thread + i, i))));
          EXPECT_EQ(buffer->Sample().value().ids.size(), 2);
          EXPECT_OK(buffer->Normalize("advantages"));
          if (i == 4) begun.count_down();
        }
      });
    }
    begun.wait();
    cluster.Restart();
  }
  EXPECT_EQ(buffer->Append(OneRow({1})).value(), 24);
  EXPECT_EQ(buffer->Describe().value().items, 5);
}

TEST(Replay, TheServerChecksItemsFromAClientThatDoesNot) {
  const LocalCluster cluster;
  const auto group = cluster.Join(0, 1);
  client::TableClient lines(client::GroupAccess::session(*group), "table", 0);
  const auto append = [&](std::string payload) {
    v1::UseRequest request;
    request.mutable_change()->mutable_append();
    return lines.Call({request, Share(std::move(payload))});
  };
  const Values values = {NAN};
  experience::Experience item = OneRow(values);
  EXPECT_THAT(append(experience::EncodeItems({&item, 1}).value()),
              FailsWith("advantages has a value"));
  item.fields.erase("advantages");
  EXPECT_THAT(append(experience::EncodeItems({&item, 1}).value()),
              FailsWith("sequences must have one"));
  EXPECT_THAT(append("\x03\x01\x01\x63"), FailsWith("field 99"));
  EXPECT_THAT(append("\x7f"), FailsWith("truncated"));
  EXPECT_EQ(ReplayBuffer::Open(*group, "table").value()->Describe().value().items, 0);
}

TEST(GroupRouting, EmptyAndFullShardsRouteAndDifferentiateAsOneProcessDoes) {
  const Values all = Gaussian(12 * 3, 0);
  const auto solve = [&](size_t begin, size_t end, Group* group) {
    const sinkhorn::Logits logits = {View(all).Slice(3 * begin, 3 * (end - begin)), 1, end - begin,
                                     3};
    sinkhorn::Collective& ranks = client::GroupAccess::routing(group);
    std::pair<std::vector<int64_t>, Values> out(2 * logits.tokens, logits.values.size);
    const Balanced balanced = Route(logits, {2}, ranks, out.first).value();
    CHECK_OK(
        LogPlanBackward(logits, balanced.scalings, logits.values, ranks, MutableView(out.second)));
    return out;
  };
  const auto whole = solve(0, 12, nullptr);
  LocalCluster().Run(3, [&](Group& group) {
    constexpr std::array<size_t, 4> kCuts = {0, 5, 5, 12};
    const size_t begin = kCuts.at(group.rank());
    const auto [experts, gradient] = solve(begin, kCuts.at(group.rank() + 1), &group);
    EXPECT_TRUE(std::equal(experts.begin(), experts.end(), &whole.first[2 * begin]));
    for (size_t i = 0; i < gradient.size(); ++i) {
      EXPECT_NEAR(gradient[i], whole.second[3 * begin + i], 1e-5);
    }
  });
}

TEST(Timesteps, ASamplerWithoutARankTakesThatOfTheThreadsGroupEvenIfItCameFirst) {
  const TimestepSampler early = TimestepSampler::Create({}).value();
  const auto draws = [](const TimestepSampler& sampler) {
    std::vector<int64_t> steps(16);
    sampler.Draw(0, steps);
    return steps;
  };
  LocalCluster().Run(3, [&](Group& group) {
    const auto own = draws(*TimestepSampler::Create({.rank = group.rank(), .world_size = 3}));
    EXPECT_EQ(draws(*TimestepSampler::Create({})), own);
    EXPECT_EQ(draws(early), own);
  });
}

TEST(Neighbors, DirectAndRelayedRanksMixAndTheLastLettersArriveBeforeTheyLeave) {
  const LocalCluster cluster;
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < 4; ++rank) {
    ranks.emplace_back([&, rank] {
      GroupOptions options = cluster.Options(rank, 4);
      options.peer_address = rank % 2 == 0 ? "" : "relay";
      const auto group = Group::Connect(options).value();
      ASSERT_OK(group->SetTopology(topology::Graph::Ring(4, /*one_way=*/true).value()));
      Values values(300'000, static_cast<float>(rank));
      const auto mixer =
          NeighborMixer::Create(*group, View(Values(values.size())), Dense(), 1).value();
      ASSERT_OK(group->NeighborAllReduce(MutableView(values), std::array<int64_t, 1>{300'000}));
      ASSERT_OK(mixer->Mix(MutableView(values)));
      EXPECT_EQ(values.back(), (rank + 2 * ((rank + 3) % 4) + (rank + 2) % 4) / 4.0);
    });
  }
}

TEST(Neighbors, ClosingAGroupEndsAWaitInAnotherThread) {
  const LocalCluster cluster;
  const auto group = cluster.Join(0, 2);
  std::jthread other(
      [&] { ASSERT_OK(cluster.Join(1, 2)->SetTopology(*topology::Graph::Ring(2))); });
  ASSERT_OK(group->SetTopology(*topology::Graph::Ring(2)));
  const std::jthread closer([&] {
    absl::SleepFor(absl::Milliseconds(200));
    group->Close();
  });
  Values values(1);
  EXPECT_THAT(group->NeighborAllReduce(MutableView(values), {}), FailsWith("closed"));
}

TEST(Overlap, WeightsLagOneRoundAndATimeoutLosesNoUpdate) {
  const LocalCluster cluster;
  GroupOptions options = cluster.Options(0, 2);
  options.timeout_seconds = 1;
  const auto hasty = Group::Connect(options).value();
  const auto slow = cluster.Join(1, 2);
  const ExchangeSpec spec = {ExchangeKind::kWeights, LayoutOf({1})};
  Tracked ahead(*hasty, spec, {0});
  Tracked other(*slow, spec, {0});
  ASSERT_OK(ahead.Sync());
  ASSERT_OK(other.Sync());
  const auto step_ahead = [&](float change) {
    ahead.values[0] += change;
    return ahead.exchange->StepAhead({&ahead.slot, 1});
  };
  EXPECT_FALSE(step_ahead(2).value());
  EXPECT_EQ(ahead.values[0], 0);
  ASSERT_OK(other.Step(0));
  EXPECT_EQ(step_ahead(20).value()->round, 1);
  EXPECT_EQ(ahead.values[0], 1);

  EXPECT_THAT(step_ahead(200), FailsWith("timed out"));
  std::jthread others_round([&] { ASSERT_OK(other.Step(0)); });
  ASSERT_OK(ahead.Sync());
  others_round.join();
  EXPECT_EQ(ahead.values[0], 11);
  ASSERT_OK(step_ahead(0));
  ASSERT_OK(other.Step(0));
  ASSERT_OK(ahead.Sync());
  EXPECT_THAT((std::array{ahead.values[0], other.values[0]}), ElementsAre(111, 111));
}

}  // namespace
}  // namespace gradwire
