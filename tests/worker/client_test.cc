// The client against a real server.
#include <algorithm>
#include <cfenv>
#include <cfloat>
#include <future>

#include "tests/support/checks.h"
#include "tests/support/local_cluster.h"
#include "tests/support/tensors.h"
#include "worker/client/exchange/exchange_access.h"
#include "worker/client/exchange/participant.h"

namespace gradwire {
namespace {

ExchangeSpec WeightsOf(size_t size, const Compressor& compressor = Dense()) {
  return {ExchangeKind::kWeights, LayoutOf({size}), RecipeFor(compressor)};
}

// A worker of a job of two that needs only one push a round.
std::unique_ptr<Group> JoinLoosely(const LocalCluster& cluster, int rank) {
  GroupOptions options = cluster.Options(rank, 2);
  options.min_workers = 1;
  options.straggler_seconds = 0;
  return Group::Connect(options).value();
}

absl::Status ReduceValues(Group& group, Values& values) {
  return group.AllReduce(MutableView(values), std::array{static_cast<int64_t>(values.size())});
}

TEST(Client, AllStartFromRankZerosWeightsAndMoveByTheMean) {
  LocalCluster().Run(3, [](Group& group) {
    const auto rank = static_cast<float>(group.rank());
    Tracked model(group, WeightsOf(2), {10 + rank, 20 + rank});
    ASSERT_OK(model.Sync());
    EXPECT_THAT(model.values, ElementsAre(10, 20));
    const RoundOutcome outcome = model.Step(rank).value();
    EXPECT_TRUE(outcome.counted);
    EXPECT_EQ(outcome.contributors, 3);
    EXPECT_THAT(model.values, ElementsAre(11, 21));
  });
}

TEST(Client, ManyJobsAndExchangesRunSideBySide) {
  const LocalCluster cluster;
  std::vector<std::jthread> jobs;
  for (int job = 1; job <= 4; ++job) {
    const auto work = [job](Group& group) {
      ExchangeSpec weighted = {
          ExchangeKind::kReduce, LayoutOf({1}), {.aggregation = Aggregation::kWeightedMean}};
      Tracked weights(group, WeightsOf(1), {0}, "generator");
      Tracked reduced(group, weighted, {0}, "critic");
      ASSERT_OK(weights.Sync());
      ASSERT_OK(reduced.Sync());
      for (int round = 0; round < 20; ++round) {
        ASSERT_OK(weights.Step(static_cast<float>(job)));
        reduced.values = {group.rank() == 0 ? 0.0F : 8.0F};
        ASSERT_OK(reduced.Step(0, {.examples = group.rank() == 0 ? 3U : 1U}));
        EXPECT_THAT(reduced.values, ElementsAre(2));
      }
      EXPECT_THAT(weights.values, ElementsAre(20 * job));
    };
    jobs.emplace_back([&cluster, work, job] { cluster.Run(2, work, std::to_string(job)); });
  }
}

TEST(Client, AWorkerThatDisagreesIsRefusedWithTheFieldNamed) {
  const LocalCluster cluster;
  const auto first = JoinLoosely(cluster, 0);
  ASSERT_OK(Tracked(*first, WeightsOf(4, Stc(0.5)), Values(4)).Sync());
  const auto second = JoinLoosely(cluster, 1);
  EXPECT_THAT(Tracked(*second, WeightsOf(5, Stc(0.5)), Values(5)).Sync(),
              FailsWith("(\"t0\") has shape [5], expected [4]"));
  EXPECT_THAT(Tracked(*second, WeightsOf(4, Stc(0.25)), Values(4)).Sync(),
              FailsWith("uplink density is 0.25, expected 0.5"));
  EXPECT_THAT(Tracked(*second, WeightsOf(4, Dgc(0.5)), Values(4)).Sync(),
              FailsWith("uplink compressor is dgc, expected stc"));
  EXPECT_THAT(Group::Connect(cluster.Options(1, 3)), FailsWith("world_size is 3, expected 2"));
  EXPECT_THAT(Group::Connect(cluster.Options(1, 2)), FailsWith("min_workers is 2, expected 1"));
  EXPECT_OK(Tracked(*second, WeightsOf(4, Stc(0.5)), Values(4)).Sync());
}

TEST(Client, EmptyScalarZeroAndEqualTensorsCompleteARound) {
  const LocalCluster cluster;
  int job = 0;
  for (Compressor compressor : EveryCompressor(0.1)) {
    compressor.warmup_rounds = 0;
    const auto work = [&](Group& group) {
      const Layout layout = {{"empty", {0, 3}}, {"scalar", {}}, {"zero", {50}}, {"equal", {50}}};
      auto exchange =
          Exchange::Create(group, "odd", {ExchangeKind::kReduce, layout, RecipeFor(compressor)})
              .value();
      std::vector<Values> values = {{}, {-1}, Values(50), Values(50, 1)};
      std::vector<Slot> slots;
      for (Values& tensor : values) slots.push_back({MutableView(tensor)});
      ASSERT_OK(exchange->Sync(slots));
      ASSERT_OK(exchange->Step(slots));
      EXPECT_THAT(values[1], ElementsAre(-1));
      EXPECT_EQ(values[2], Values(50));
      Values expected(50);
      std::fill_n(expected.begin(), compressor.density < 1 ? 5 : 50, 1);
      EXPECT_EQ(values[3], expected);
    };
    cluster.Run(2, work, std::to_string(++job));
  }
}

TEST(Client, AMissingGradientCountsAsZeroUnlessAllRanksLackIt) {
  LocalCluster().Run(2, [](Group& group) {
    Tracked gradient(group, {ExchangeKind::kReduce, LayoutOf({1})}, {6});
    ASSERT_OK(gradient.Sync());
    gradient.slot.present = group.rank() == 0;
    ASSERT_OK(gradient.Step(0));
    EXPECT_TRUE(gradient.slot.present);
    EXPECT_THAT(gradient.values, ElementsAre(3));
    gradient.slot.present = false;
    ASSERT_OK(gradient.Step(0));
    EXPECT_FALSE(gradient.slot.present);
  });
}

TEST(Client, OneRankCanHaveAllSkipARound) {
  for (const bool undo : {false, true}) {
    LocalCluster().Run(2, [undo](Group& group) {
      Tracked model(group, WeightsOf(2, Stc(0.5)), {0, 0});
      ASSERT_OK(model.Sync());
      ASSERT_OK(model.Step(1));
      const auto outcome = group.rank() == 1 ? model.exchange->Skip({&model.slot, 1}, "overflow")
                                             : model.Step(4, {.undo_if_skipped = undo});
      EXPECT_EQ(outcome.value().skip_reason, "rank 1 asked to skip it: overflow");
      EXPECT_THAT(model.values, ElementsAre(1, 0));
      const float kept = group.rank() == 0 && !undo ? 4 : 0;
      EXPECT_THAT(model.exchange->residual(0), ElementsAre(kept, 1 + kept));
    });
  }
}

TEST(Client, ALatePushIsNotAppliedAndReturnsToTheResidual) {
  const LocalCluster cluster;
  const auto fast_group = JoinLoosely(cluster, 0);
  const auto slow_group = JoinLoosely(cluster, 1);
  Tracked fast(*fast_group, WeightsOf(2000, Stc(0.001)), Values(2000));
  Tracked slow(*slow_group, WeightsOf(2000, Stc(0.001)), Values(2000));
  ASSERT_OK(fast.Sync());
  ASSERT_OK(slow.Sync());
  for (int round = 0; round < 3; ++round) EXPECT_EQ(fast.Step(1).value().contributors, 1);
  EXPECT_FALSE(slow.Step(5).value().counted);
  EXPECT_EQ(slow.exchange->round(), 3);
  EXPECT_EQ(slow.values, fast.values);
  EXPECT_THAT(slow.exchange->residual(0), testing::Each(5));
  EXPECT_EQ(slow_group->stats().down.snapshot_bytes, 0) << "the ring was cheaper";
  EXPECT_GT(slow_group->stats().catch_up_bytes, 0);

  for (int round = 0; round < 200; ++round) ASSERT_OK(fast.Step(0.1F));
  EXPECT_FALSE(slow.Step(0).value().counted);
  EXPECT_EQ(slow.values, fast.values);
  EXPECT_GT(slow_group->stats().down.snapshot_bytes, 8000) << "the ring had moved on";
}

TEST(Client, AWaitEndsAtItsDeadlineNamingTheRankAndCanBeResumed) {
  const LocalCluster cluster;
  GroupOptions options = cluster.Options(0, 2);
  options.timeout_seconds = 2;
  const auto group = Group::Connect(options).value();
  Tracked model(*group, WeightsOf(1), {0});
  ASSERT_OK(model.Sync());
  EXPECT_THAT(model.Step(2), FailsWith("round 1 of job \"test\", waiting for rank 1 (not joined)"));
  EXPECT_THAT(model.Step(0), FailsWith("round 1 is unfinished"));

  const auto other_group = cluster.Join(1, 2);
  Tracked other(*other_group, WeightsOf(1), {0});
  ASSERT_OK(other.Sync());
  auto step = std::async(std::launch::async, [&] { return other.Step(4); });
  EXPECT_OK(model.Sync());
  EXPECT_OK(step.get());
  EXPECT_THAT(model.values, ElementsAre(3));
}

TEST(Client, ATensorOverTheMessageLimitTravelsInChunks) {
  LocalCluster().Run(2, [](Group& group) {
    constexpr size_t kSize = (5 << 20) / 4;
    Tracked model(group, WeightsOf(kSize), Values(kSize, static_cast<float>(1 + group.rank())));
    ASSERT_OK(model.Sync());
    ASSERT_OK(model.Step(2));
    EXPECT_TRUE(model.values == Values(kSize, 3));
    EXPECT_GT(group.stats().up.round_bytes, 5 << 20);
  });
}

TEST(Client, AWorkerThatComputesSilentlyIsNotEvicted) {
  const LocalCluster cluster({.lease_seconds = 2});
  // The round waits for rank 1 for as long as that counts as live, and no longer.
  const auto join = [&](int rank) {
    GroupOptions options = cluster.Options(rank, 2);
    options.min_workers = 1;
    options.straggler_seconds = 600;
    return Group::Connect(options).value();
  };
  const auto waiting_group = join(0);
  const auto silent_group = join(1);
  Tracked waiting(*waiting_group, WeightsOf(1), {0});
  Tracked silent(*silent_group, WeightsOf(1), {0});
  ASSERT_OK(waiting.Sync());
  ASSERT_OK(silent.Sync());
  auto step = std::async(std::launch::async, [&] { return waiting.Step(1); });
  absl::SleepFor(absl::Seconds(5));
  EXPECT_EQ(silent.Step(1).value().contributors, 2);
  EXPECT_OK(step.get());
  EXPECT_EQ(silent_group->stats().reconnects, 0);
}

TEST(Client, AllReduceIsLosslessInFloat64AndTakesAnyShape) {
  LocalCluster().Run(2, [](Group& group) {
    std::vector<double> wide = {1 + 0x1p-50 * group.rank(), DBL_MAX};
    ASSERT_OK(group.AllReduce(MutableView(wide), std::array<int64_t, 1>{2}));
    EXPECT_THAT(wide, ElementsAre(1 + 0x1p-51, DBL_MAX));
    Values narrow(7, static_cast<float>(group.rank()));
    ASSERT_OK(ReduceValues(group, narrow));
    EXPECT_EQ(narrow, Values(7, 0.5));
  });
}

TEST(Client, AllRanksHearWhyAnAllReduceFailedAndCanGoOn) {
  LocalCluster().Run(2, [](Group& group) {
    Values values(2 + static_cast<size_t>(group.rank()));
    EXPECT_THAT(ReduceValues(group, values), FailsWith("shape [3], expected [2]"));
    values = {group.rank() == 0 ? 1 : NAN};
    EXPECT_THAT(ReduceValues(group, values), FailsWith("not finite"));
    values = {1};
    EXPECT_OK(ReduceValues(group, values));
  });
}

TEST(Client, AnIdleJobLeavesMemoryAndComesBackWhole) {
  const LocalCluster cluster({.idle_seconds = 0, .limits = {.max_buffered_bytes = 3 << 20}});
  const ExchangeSpec spec = WeightsOf(100'000, Stc(0.01));
  const auto train = [&](const std::string& job, int rounds) {
    const auto group = cluster.Join(0, 1, job);
    Tracked model(*group, spec, Gaussian(100'000, 0));
    // There is room for one job, so this works only once the last one has been moved to disk.
    for (int tries = 0; !model.Sync().ok(); ++tries) {
      CHECK_LT(tries, 500);
      absl::SleepFor(absl::Milliseconds(20));
    }
    for (int round = 0; round < rounds; ++round) CHECK_OK(model.Step(1));
    return std::pair(model.exchange->round(), model.exchange->WeightsSha256());
  };
  const auto first = train("first", 3);
  train("second", 1);
  EXPECT_EQ(train("first", 0), first);
}

TEST(Client, StateThatALaterProcessHasOvertakenGivesUpItsResidual) {
  const LocalCluster cluster;
  const auto group = cluster.Join(0, 1);
  Tracked model(*group, WeightsOf(2, Stc(0.5)), {0, 0});
  ASSERT_OK(model.Sync());
  ASSERT_OK(model.Step(1));
  const std::string state = model.exchange->SaveState();
  ASSERT_OK(model.Step(0));
  ASSERT_OK(model.exchange->LoadState(state, OtherJob::kRefuse));
  ASSERT_OK(model.Sync());
  ASSERT_OK(model.Step(0));
  EXPECT_THAT(model.values, ElementsAre(1, 1));
}

TEST(Client, StateCanBeCarriedOverToANewJob) {
  const LocalCluster cluster;
  std::string state;
  const ExchangeSpec spec = WeightsOf(2, Stc(0.5));
  cluster.Run(
      1,
      [&](Group& group) {
        Tracked model(group, spec, {0, 0});
        ASSERT_OK(model.Sync());
        ASSERT_OK(model.Step(1));
        state = model.exchange->SaveState();
      },
      "old");
  cluster.Run(
      1,
      [&](Group& group) {
        Tracked model(group, spec, {7, 7});
        ASSERT_OK(model.Sync());
        EXPECT_THAT(model.exchange->LoadState(state, OtherJob::kRefuse),
                    FailsWith("does not have"));
        ASSERT_OK(model.exchange->LoadState(state, OtherJob::kCarryOver));
        ASSERT_OK(model.Sync());
        ASSERT_OK(model.Step(0));
        EXPECT_THAT(model.values, ElementsAre(1, 1));
      },
      "new");
}

TEST(Client, TheCallersRoundingModeChangesNoBit) {
  const LocalCluster cluster;
  const auto train = [&](int mode) {
    const auto group = cluster.Join(0, 1, std::to_string(mode));
    Tracked model(*group, WeightsOf(1), {0});
    CHECK_OK(model.Sync());
    for (int round = 0; round < 64; ++round) {
      model.values[0] = round % 2 == 0 ? 777.7F : 1e-3F * static_cast<float>(round + 1);
      std::fesetround(mode);
      EXPECT_OK(model.exchange->Step({&model.slot, 1}));
      EXPECT_EQ(std::fegetround(), mode);
      std::fesetround(FE_TONEAREST);
    }
    return model.exchange->WeightsSha256();
  };
  EXPECT_EQ(train(FE_UPWARD), train(FE_TONEAREST));
}

TEST(Client, WeightsThatDivergeAreAnErrorAndNeverSilent) {
  const LocalCluster cluster;
  const auto group = cluster.Join(0, 1);
  Tracked model(*group, WeightsOf(2), {0, 0});
  ASSERT_OK(model.Sync());
  ASSERT_OK(model.Step(1));
  // As a fault of the machine would.
  const auto& weights =
      client::ExchangeAccess::participant(*model.exchange).store().host().weights();
  const_cast<float*>(static_cast<const float*>(weights->tensor(0).data))[1] = 5;
  EXPECT_THAT(model.Step(1), FailsWith("rank 0's weights differ from the server's after round 1"));
}

TEST(Client, StateThatALaterProcessHasOvertakenKeepsWhatThatDidNotSend) {
  const LocalCluster cluster;
  const auto group = cluster.Join(0, 1);
  Tracked model(*group, WeightsOf(4, Stc(0.25)), Values(4));
  ASSERT_OK(model.Sync());
  ASSERT_OK(model.Step(1));
  const std::string state = model.exchange->SaveState();
  ASSERT_OK(model.Step(0));
  ASSERT_OK(model.exchange->LoadState(state, OtherJob::kRefuse));
  ASSERT_OK(model.Sync());
  EXPECT_THAT(model.values, ElementsAre(1, 1, 0, 0));
  EXPECT_THAT(model.exchange->residual(0), ElementsAre(0, 0, 1, 1));
}

}  // namespace
}  // namespace gradwire
