// Publishers and followers against a real server. The Python tests cover their behaviour in full;
// this puts their threads and memory under the sanitizers.
#include "gradwire/publication.h"

#include <thread>

#include "common/formats/archive.h"
#include "tests/support/checks.h"
#include "tests/support/local_cluster.h"
#include "tests/support/tensors.h"

namespace gradwire {
namespace {

TEST(Publication, SwapsSeeOnlyWholeVersionsWhileAThreadDownloadsAndTheServerRestarts) {
  constexpr uint64_t kVersions = 30;
  const auto values_of = [](uint64_t version) {
    Values values = Gaussian(30'000, 0);
    for (size_t i = 0; i < values.size(); i += 7) values[i] += static_cast<float>(version);
    return values;
  };
  const ScratchFolder state;
  LocalCluster cluster({.state_dir = state.path(), .durability = "process"});
  const auto group = cluster.Join(0, 1);
  const std::vector<ModelTensor> model = {{"weight", {30'000}}};
  const auto publisher = Publisher::Open(*group, model).value();
  const auto follower = Follower::Open(model, {.connection = cluster.Options(0, 1)}).value();
  std::jthread downloads([&] {
    for (uint64_t held = 0; held < kVersions;) held = follower->Download({held + 1}).value();
  });
  const auto swap = [&] {
    std::string seen;
    const absl::StatusOr<uint64_t> version =
        follower->Swap([&](std::span<const FollowedTensor> tensors) {
          seen = tensors[0].values.bytes();
          return absl::OkStatus();
        });
    EXPECT_TRUE(!version.ok() || seen == View(values_of(*version)).bytes());
    return version.value_or(0);
  };
  for (uint64_t version = 1; version <= kVersions; ++version) {
    const Values values = values_of(version);
    const experience::Array array = {model[0].type, model[0].shape,
                                     reinterpret_cast<const char*>(values.data())};
    EXPECT_EQ(publisher->Publish({&array, 1}).value(), version);
    if (version == kVersions / 2) cluster.Restart();
    swap();
  }
  downloads.join();
  EXPECT_EQ(swap(), kVersions);
}

TEST(Publication, AnOwnedCopyOfAFollowersTensorOutlastsTheNextDownload) {
  const LocalCluster cluster;
  const auto group = cluster.Join(0, 1);
  const std::vector<ModelTensor> model = {{"weight", {1000}}};
  const auto publisher = Publisher::Open(*group, model).value();
  const auto follower = Follower::Open(model, {.connection = cluster.Options(0, 1)}).value();
  Values values = Gaussian(1000, 0);
  const experience::Array array = {model[0].type, model[0].shape,
                                   reinterpret_cast<const char*>(values.data())};
  ASSERT_OK(follower->Download({publisher->Publish({&array, 1}).value()}));
  experience::Array kept;
  ASSERT_OK(follower->Swap([&](std::span<const FollowedTensor> tensors) {
    kept = tensors[0].values.Owned();
    return absl::OkStatus();
  }));
  values[0] += 1;
  ASSERT_OK(follower->Download({publisher->Publish({&array, 1}).value()}));
  EXPECT_TRUE(kept.bytes() == View(Gaussian(1000, 0)).bytes());
}

TEST(Publication, ABufferIsNeverRoundedAndARestartNeverGoesBackToTheFirstWeights) {
  using enum experience::ElementType;
  const LocalCluster cluster;
  const auto publish = [](Publisher& publisher, const Values& values) {
    const experience::Array array = {kFloat32, {100}, reinterpret_cast<const char*>(values.data())};
    return publisher.Publish({&array, 1});
  };
  const Values first = Gaussian(100, 0);
  Values trained = first;
  {
    const auto group = cluster.Join(0, 1);
    const auto narrow =
        Publisher::Open(*group, {{"mean", {100}, kBFloat16, Role::kBuffer}}, {"other"}).value();
    EXPECT_THAT(publish(*narrow, first), FailsWith("is published as bfloat16"));
    const auto publisher = Publisher::Open(*group, {{"weight", {100}}}).value();
    ASSERT_OK(publish(*publisher, first));
    trained[0] += 1;
    ASSERT_OK(publish(*publisher, trained));
  }
  const auto group = cluster.Join(0, 1);
  const auto publisher = Publisher::Open(*group, {{"weight", {100}}}).value();
  EXPECT_THAT(publish(*publisher, first), FailsWith("do not go on from version 2"));
  EXPECT_EQ(publish(*publisher, trained).value(), 3);
}

TEST(Publication, AFollowerOfTrainingComparesItsFrozenTensorsAtEachSwap) {
  const LocalCluster cluster;
  const auto group = cluster.Join(0, 1);
  Values base = Gaussian(4, 0);
  const ExchangeSpec spec = {
      ExchangeKind::kWeights, {{"adapter", {1}}}, {}, {{"base", Crc32c(View(base).bytes())}}};
  Tracked adapter(*group, spec, {7});
  ASSERT_OK(adapter.Sync());
  const auto read = [&](size_t /*place*/, const experience::Array& out) {
    Convert(View(base), {out.owner.get(), out.size(), *AsFloatType(out.type)});
    return absl::OkStatus();
  };
  const auto follower = Follower::Open({{"adapter", {1}}, {"base", {4}}},
                                       {.connection = cluster.Options(0, 1), .read_model = read})
                            .value();
  ASSERT_OK(follower->Download());
  const auto write = [](std::span<const FollowedTensor> /*tensors*/) { return absl::OkStatus(); };
  EXPECT_OK(follower->Swap(write));
  base[3] = 0;
  EXPECT_THAT(follower->Swap(write), FailsWith("frozen tensor \"base\" differs"));
}

TEST(Publication, ADownloadKeepsItsOwnTimeoutOnAConnectionThatHasNone) {
  GroupOptions connection = LocalCluster().Options(0, 1);
  connection.timeout_seconds = INFINITY;
  const auto follower = Follower::Open({{"weight", {4}}}, {.connection = connection}).value();
  EXPECT_THAT(follower->Download({.number = 1, .timeout_seconds = 0}), FailsWith("timed out"));
}

}  // namespace
}  // namespace gradwire
