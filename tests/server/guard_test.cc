#include "server/screening/guard.h"

#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire::server {
namespace {

class GuardOfThree : public testing::Test {
 protected:
  // By rank; a negative norm stands for no push.
  std::map<uint32_t, Verdict> Round(const std::vector<double>& norms) {
    std::map<uint32_t, JudgedPush> pushes;
    for (uint32_t rank = 0; rank < norms.size(); ++rank) {
      if (norms[rank] >= 0)
        pushes[rank] = {
            {norms[rank]}, 1, rank < examples_.size() ? examples_[rank] : 0, weights_norm_};
    }
    auto verdicts = Judge(recipe_, ++round_, pushes, marks_);
    for (const auto& [rank, verdict] : verdicts) {
      marks_[rank].set_round(round_);
      *marks_[rank].mutable_guard() = verdict.record;
    }
    return verdicts;
  }

  uint64_t round_ = 0;
  Recipe recipe_ = {.guard = 3};
  std::vector<uint64_t> examples_;
  double weights_norm_ = 0;
  std::map<uint32_t, stored::v1::Mark> marks_;
};

TEST_F(GuardOfThree, TheFirstRoundIsGuardedByTheOtherRanks) {
  auto verdicts = Round({1, 2, 2.5, 600});
  EXPECT_DOUBLE_EQ(verdicts[3].parameter_scale, 0.01);
  EXPECT_EQ(verdicts[2].parameter_scale, 1);
}

TEST_F(GuardOfThree, ALoneRankIsGuardedByItsPastAndMayChangeForGood) {
  for (int i = 0; i < 5; ++i) Round({1});
  EXPECT_DOUBLE_EQ(Round({300})[0].parameter_scale, 0.01);
  EXPECT_DOUBLE_EQ(Round({300})[0].parameter_scale, 0.01);
  EXPECT_EQ(Round({300})[0].parameter_scale, 1);
}

TEST_F(GuardOfThree, AFastRankThatFillsRoundsAloneCannotRaiseTheUsualNorm) {
  Round({1, 1, 1});
  for (int i = 0; i < 50; ++i) EXPECT_DOUBLE_EQ(Round({-1, -1, 30})[2].parameter_scale, 0.1);
}

TEST_F(GuardOfThree, FiveStrikesSetARankAsideAndFiveGoodPushesBringItBack) {
  for (int i = 1; i <= 20; ++i) EXPECT_EQ(Round({1, 1, 50})[2].record.set_aside(), i >= 5) << i;
  EXPECT_TRUE(Round({1, 1, 0})[2].record.set_aside());
  for (int i = 1; i <= 6; ++i) EXPECT_EQ(Round({1, 1, 1})[2].record.set_aside(), i < 5) << i;
  EXPECT_EQ(marks_[2].guard().clipped_pushes(), 20);
}

TEST_F(GuardOfThree, AnOccasionalSpikeSetsNobodyAside) {
  for (int i = 0; i < 100; ++i)
    EXPECT_FALSE(Round({1, 1, i % 3 == 0 ? 9.0 : 1})[2].record.set_aside());
}

class LenientGuard : public GuardOfThree {
 protected:
  LenientGuard() {
    recipe_ = {.lenient_guard = true};
    weights_norm_ = 100;
  }
};

TEST_F(LenientGuard, StopsAGrossOutlierEvenOfTwoSites) {
  auto verdicts = Round({0.1, 100});
  EXPECT_DOUBLE_EQ(verdicts[1].parameter_scale, 0.001);
  EXPECT_EQ(verdicts[0].parameter_scale, 1);
}

TEST_F(LenientGuard, HoldsARepeatOffenderToTheUsualNormUntilItIsMended) {
  for (int i = 0; i < 5; ++i) Round({1, 1, 1000});
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(Round({1, 1, 20})[2].record.set_aside());
  for (int i = 1; i <= 6; ++i) EXPECT_EQ(Round({1, 1, 2})[2].record.set_aside(), i < 5) << i;
}

TEST_F(LenientGuard, LeavesASiteThatIsMerelyLouder) {
  for (int i = 0; i < 20; ++i) EXPECT_EQ(Round({1, 1, 40})[2].parameter_scale, 1);
}

TEST_F(LenientGuard, LeavesASmallSiteItsLargerGradient) {
  examples_ = {1000, 1000, 2};
  for (int i = 0; i < 20; ++i) EXPECT_EQ(Round({0.01, 0.01, 10})[2].parameter_scale, 1);
  EXPECT_LT(Round({0.01, 0.01, 1e4})[2].parameter_scale, 1);
}

TEST_F(LenientGuard, LeavesASiteThatStillLearnsWhenTheOthersHaveConverged) {
  Round({1, 1, 1});
  for (int i = 0; i < 20; ++i) EXPECT_EQ(Round({1e-9, 1e-9, 2})[2].parameter_scale, 1);
}

TEST_F(LenientGuard, LeavesASiteThatJoinsALoneOneWhichHasConverged) {
  Round({1});
  for (int i = 0; i < 10; ++i) Round({1e-4});
  for (int i = 0; i < 20; ++i) EXPECT_EQ(Round({1e-4, 2})[1].parameter_scale, 1);
}

TEST_F(LenientGuard, LeavesAPushThatIsHarmlessBesideTheWeights) {
  for (int i = 0; i < 20; ++i) EXPECT_EQ(Round({1e-9, 1e-9, 0.5})[2].parameter_scale, 1);
}

TEST_F(LenientGuard, LeavesABigPushOfEverySite) {
  for (int i = 0; i < 5; ++i) Round({0.01, 0.01, 0.01});
  for (const auto& [rank, verdict] : Round({100, 90, 110})) EXPECT_EQ(verdict.parameter_scale, 1);
}

TEST(Guard, EveryFormHasItsNormAndCountersHaveNone) {
  const std::vector<float> values = {3, 0, -4};
  const std::array<CompressedTensor, 4> tensors = {{{3, DenseForm{View(values), nullptr}},
                                                    {3, SignsOf(values, 2)},
                                                    {3, SparseForm{{1}, {-7}}},
                                                    {3, DenseForm{View(values), nullptr}}}};
  Layout layout = LayoutOf({3, 3, 3, 3});
  layout[2].role = layout[3].role = Role::kBuffer;
  layout[3].dtype = DType::kInt64;
  EXPECT_DOUBLE_EQ(SquaredNormsOf(tensors, layout).parameters, 25 + 8);
  EXPECT_DOUBLE_EQ(NormsFrom(SquaredNormsOf(tensors, layout)).buffers, 7);
}

}  // namespace
}  // namespace gradwire::server
