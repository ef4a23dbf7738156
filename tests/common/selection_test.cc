#include "common/compression/selection.h"

#include <algorithm>
#include <numeric>

#include "absl/crc/crc32c.h"
#include "common/base/random.h"
#include "common/compression/bit_counts.h"
#include "common/compression/error_feedback.h"
#include "common/tensor/bit_kernels.h"
#include "common/tensor/kernels.h"
#include "hwy/targets.h"
#include "nlohmann/json.hpp"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

// After GoogleTest, which it extends.
#include "rapidcheck/gtest.h"

namespace gradwire {
namespace {

std::vector<uint32_t> SelectBySorting(const Values& values, size_t k) {
  std::vector<uint32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](uint32_t i) { return values[i] == 0; });
  std::ranges::stable_sort(order, std::greater(), [&](uint32_t i) { return std::fabs(values[i]); });
  order.resize(std::min(k, order.size()));
  std::ranges::sort(order);
  return order;
}

SparseForm Select(const Values& values, double density, double fraction = 1, uint64_t seed = 0) {
  const Update update = {View(values)};
  return SelectLargest({values.size(), &update}, density, fraction, seed);
}

TEST(Selection, MatchesTheReferenceImplementations) {
  const nlohmann::json cases = nlohmann::json::parse(ReadData("compression.json"));
  ASSERT_GT(cases.size(), 0);
  for (const nlohmann::json& expected : cases) {
    const auto values = expected["input"].get<Values>();
    const auto density = expected["density"].get<double>();
    const auto kept = expected["kept"].get<std::vector<uint32_t>>();
    for (const Compressor& compressor : {Dense(), Dgc(density), Stc(density), SignSgd()}) {
      const CompressedTensor tensor = CompressOnce(View(values), compressor).value();
      const std::string name(MethodName(compressor.method));
      EXPECT_EQ(NominalBits(tensor, compressor.method),
                expected["nominal_bits"][name].get<uint64_t>());
      if (name == "dgc" || name == "stc") EXPECT_EQ(NonzeroIndices(tensor), kept);
      if (name == "stc")
        EXPECT_NEAR(Peak(tensor) / expected["stc_magnitude"].get<double>(), 1, 1e-6);
    }
    EXPECT_NEAR(EstimatedStcBits(kept.size(), values.size()) /
                    expected["nominal_bits"]["stc_estimate"].get<double>(),
                1, 1e-6);
  }
}

TEST(Selection, NearIntegersAreSnappedBeforeRoundingUp) {
  EXPECT_EQ(EntriesToKeep(100, 0.07), 7);
  EXPECT_EQ(EntriesToKeep(100, 0.0701), 8);
  EXPECT_EQ(EntriesToKeep(10, 1e-300), 1);
  EXPECT_EQ(EntriesToKeep(0, 0.5), 0);
}

RC_GTEST_PROP(Selection, ExactSelectionEqualsSorting, ()) {
  const auto seed = *rc::gen::arbitrary<uint64_t>();
  const size_t size = *rc::gen::element<size_t>(0, 1, 15, 17, 2049, 20'011);
  const Values values = AwkwardTensor(*rc::gen::element(0, 1, 2, 3, 4, 5, 6), size, seed);
  const double density = *rc::gen::element(1e-9, 0.001, 0.01, 0.07, 0.5, 1.0);
  RC_ASSERT(Select(values, density, 1, seed).indices ==
            SelectBySorting(values, EntriesToKeep(size, density)));
}

RC_GTEST_PROP(Selection, SparseUpdatesSelectAsTheirDenseFormsDo, ()) {
  const size_t size = *rc::gen::element<size_t>(1000, 4099);
  const RoundSettings round = {.density = *rc::gen::element(0.001, 0.004)};
  const Compressor compressor = *rc::gen::element(Stc(round.density), Dgc(round.density));
  ErrorFeedback sparse(compressor, size);
  ErrorFeedback dense(compressor, size);
  for (int turn = 0; turn < 6; ++turn) {
    // The one large update makes it drop its line peaks, and measure them again afterwards.
    const Values values =
        AwkwardTensor(*rc::gen::element(0, 4, 5), size, *rc::gen::arbitrary<uint64_t>());
    Values thinned(size);
    for (size_t i = 0; i < size; i += turn == 3 ? 2 : 397) {
      thinned[size - 1 - i] = values[i];
      thinned[i / 397] = values[i];
    }
    const CompressedTensor update = {size, Select(thinned, 1)};
    sparse.Accumulate(update, {});
    const CompressedTensor sent = sparse.Select(round);
    sparse.Add(sent, -1);
    RC_ASSERT(ValuesOf(sent) == ValuesOf(dense.CompressChecked(Update{View(thinned)}, round)));
    RC_ASSERT(std::ranges::equal(sparse.residual(), dense.residual()));
  }
}

TEST(Selection, ASampleThatMisleadsCostsASecondPassButNotExactness) {
  // One entry is sampled from each stretch of 10, and only the sampled ones are made large.
  Values update(1000, 1);
  SeededRandom draws(0);
  for (size_t stretch = 0; stretch < 60; ++stretch) update[stretch * 10 + draws.Below(10)] = 2;
  ErrorFeedback feedback(Dgc(0.08), update.size());
  const CompressedTensor sent = feedback.Compress({View(update)}, {.density = 0.08}).value();
  EXPECT_EQ(NonzeroIndices(sent), SelectBySorting(update, 80));
  EXPECT_EQ(Peak(View(feedback.residual())), 1) << "the update was added twice";
}

TEST(Selection, SampledSelectionKeepsNearlyKOfTheLargestEvenWithTwoScales) {
  const Values values = AwkwardTensor(2, 500'000, 4);
  size_t fewest = 500;
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const SparseForm found = Select(values, 0.001, 0.01, seed);
    EXPECT_THAT(found.indices.size(), testing::AllOf(testing::Ge(350), testing::Le(500)));
    EXPECT_EQ(found.indices,
              Select(values, static_cast<double>(found.indices.size()) / 500'000).indices);
    EXPECT_EQ(found.indices, Select(values, 0.001, 0.01, seed).indices);
    fewest = std::min(fewest, found.indices.size());
  }
  EXPECT_LT(fewest, 500) << "the threshold never came from the sample";
}

TEST(Selection, SampledSelectionIsExactWhenItsThresholdIsZeroOrThePeak) {
  Values mostly_zero(100'000);
  mostly_zero[77] = mostly_zero[99'999] = 1;
  EXPECT_THAT(Select(mostly_zero, 0.01, 0.01).indices, ElementsAre(77, 99'999));
  Values plateau = Gaussian(100'000, 5);
  for (size_t i = 0; i < 990; ++i) plateau[i * 101] = 50;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    EXPECT_GT(Select(plateau, 0.01, 0.01, seed).indices.size(), 990) << "it stopped at the peak";
  }
}

// Three rounds of error feedback and a decode, for every compressor and kind of tensor.
std::string Transcript() {
  std::string transcript;
  for (int kind = 0; kind < kTensorKinds; ++kind) {
    for (size_t size : {1, 63, 4099}) {
      for (const Compressor& compressor : EveryCompressor(kind % 2 == 0 ? 0.02 : 0.6)) {
        ErrorFeedback feedback(compressor, size);
        Values weights = Gaussian(size, 9);
        for (uint64_t round = 0; round < 3; ++round) {
          const Values update = AwkwardTensor(kind, size, round);
          const std::optional base = round == 2 ? std::optional(View(weights)) : std::nullopt;
          const auto sent = feedback.Compress({View(update), base}, {compressor.density, round});
          const std::string payload = EncodePayload({&sent.value(), 1});
          AddTo(DecodePayload(payload, LayoutOf({size})).value()[0], 1, MutableView(weights));
          transcript += payload;
        }
        Values momentum = Gaussian(size, 10);
        kernels::DecayAndAdd(momentum, 0.9F, weights.data());
        transcript.append(View(feedback.residual()).bytes()).append(View(momentum).bytes());
      }
    }
  }
  return transcript;
}

TEST(Selection, SeveralThreadsGiveTheSameBytesAndResidualAndFindTheSameBadValue) {
  constexpr size_t kSize = (size_t{1} << 22) + 77;
  const Values pattern = AwkwardTensor(4, 100'003, 0);
  Values values(kSize);
  for (size_t i = 0; i < kSize; i += pattern.size()) {
    std::copy_n(pattern.begin(), std::min(pattern.size(), kSize - i), &values[i]);
  }
  for (const Compressor& compressor : {Stc(0.001), SignSgd()}) {
    const auto encode = [&](int threads) {
      ErrorFeedback feedback(compressor, kSize);
      const auto sent =
          feedback.Compress({View(values)}, {compressor.density, 0, FLT_MAX, 1, threads});
      return EncodePayload({&sent.value(), 1}) + std::string(View(feedback.residual()).bytes());
    };
    EXPECT_TRUE(encode(1) == encode(2));
  }
  values.back() = NAN;
  for (const Compressor& compressor : {Stc(0.001), SignSgd()}) {
    EXPECT_THAT(ErrorFeedback(compressor, kSize).Compress({View(values)}, {.threads = 2}),
                FailsWith("not finite"));
  }
}

TEST(Kernels, TheChecksumIsCrc32c) {
  EXPECT_EQ(kernels::ExtendCrc32c(0, "123456789"), 0xe3069283);
  const Values noise = Gaussian(100'000, 6);
  for (size_t size : {7, 4097, 65'536, 399'999}) {
    const std::string_view bytes = View(noise).bytes().substr(1, size);
    EXPECT_EQ(absl::crc32c_t{kernels::ExtendCrc32c(5, bytes)},
              absl::ExtendCrc32c(absl::crc32c_t{5}, bytes));
  }
}

TEST(Kernels, APeakIsFoundWhereverItIs) {
  Values values(20'011, 1);
  for (size_t i = 0; i < values.size(); i += i < 19'900 ? 61 : 1) {
    values[i] = -2;
    ASSERT_EQ(Peak(View(values)), 2) << i;
    values[i] = 1;
  }
}

TEST(Kernels, EveryHighwayTargetGivesTheSameBytesAsTheScalarCode) {
  const auto use = [](int64_t target) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  };
  const int64_t supported = hwy::SupportedTargets() & HWY_ATTAINABLE_TARGETS;
  use(HWY_BASELINE_SCALAR);
  ASSERT_EQ(kernels::ActiveTarget(), HWY_BASELINE_SCALAR);
  const std::string scalar = Transcript();
  int compared = 0;
  for (int64_t rest = supported & ~HWY_BASELINE_SCALAR; rest != 0; rest &= rest - 1) {
    const int64_t target = rest & -rest;
    use(target);
    if (kernels::ActiveTarget() != target) continue;
    EXPECT_TRUE(Transcript() == scalar) << hwy::TargetName(target);
    ++compared;
  }
  use(0);
  EXPECT_GT(compared, 0);
}

}  // namespace
}  // namespace gradwire
