#include "server/exchange/pace_keeper.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/round/correction.h"
#include "common/round/disagreement.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire::server {
namespace {

constexpr size_t kWeights = 2100;

std::vector<CompressedTensor> AsTensors(const Values& values) {
  return {{values.size(), DenseForm{View(values), nullptr}}};
}

// Rank 0 is the slow one. Advice shows in the push after the next, as with a real worker.
class ThreePacedRanks : public testing::Test {
 protected:
  // Each step has a part that all ranks share, a part of the rank's own, and noise.
  void Run(int rounds, float own_share) {
    for (int round = 0; round < rounds; ++round) {
      std::map<uint32_t, DecodedPush> pushes;
      Values mean(kWeights);
      for (uint32_t rank = 0; rank < 3; ++rank) {
        const v1::Result& advice = advice_[rank][0];
        uint32_t steps = std::max(speeds_[rank], advice.least_steps());
        if (advice.has_most_steps()) steps = std::min(steps, advice.most_steps());
        steps += std::exchange(head_starts_[rank], 0);
        totals_[rank] += steps;
        const Values& own = own_[rank];
        Values push = Gaussian(kWeights, ++seed_);
        const auto count = static_cast<float>(steps);
        for (size_t i = 0; i < kWeights; ++i)
          push[i] = std::sqrt(count) * push[i] + count * (0.2F * common_[i] + own_share * own[i]);
        for (size_t i = 0; i < kWeights; ++i) mean[i] += push[i] / 3;
        measures_[rank].AddPush(AsTensors(push), steps);
        pushes[rank].head.mutable_pace()->set_steps(steps);
        pushes[rank].head.mutable_pace()->set_follows_link(follows_link_);
      }
      keeper_.NoteRound(pushes, level() && !disagree());
      for (Disagreement& measure : measures_) measure.AddResult(AsTensors(mean), 3);
      for (uint32_t rank = 0; rank < 3; ++rank) {
        advice_[rank][0] = std::exchange(advice_[rank][1], {});
        keeper_.Advise(rank, advice_[rank][1]);
      }
    }
  }

  std::optional<double> level() const {
    return std::max({measures_[0].level(), measures_[1].level(), measures_[2].level()});
  }
  bool disagree() const { return level() > kAlikePercent / 100.0; }
  int64_t spread() const { return std::ranges::max(totals_) - std::ranges::min(totals_); }

  const Values common_ = Gaussian(kWeights, 0);
  const std::array<Values, 3> own_ = {Gaussian(kWeights, 1), Gaussian(kWeights, 2),
                                      Gaussian(kWeights, 3)};
  const Layout layout_ = LayoutOf({kWeights});
  std::vector<Disagreement> measures_ = std::vector(3, Disagreement(layout_));
  PaceKeeper keeper_;
  std::array<uint32_t, 3> speeds_ = {5, 20, 12};
  std::array<uint32_t, 3> head_starts_ = {};
  std::array<int64_t, 3> totals_ = {};
  std::array<std::array<v1::Result, 2>, 3> advice_;
  bool follows_link_ = true;
  uint64_t seed_ = 1000;
};

TEST_F(ThreePacedRanks, RanksThatAreAlikeGoAtTheirOwnSpeed) {
  Run(100, 0);
  EXPECT_FALSE(disagree());
  EXPECT_GT(totals_[1], 3 * totals_[0]);
}

TEST_F(ThreePacedRanks, RanksThatDifferStayWithinTwoRoundsAndTheSlowOneLosesNothing) {
  Run(100, 0.2F);
  EXPECT_TRUE(disagree());
  EXPECT_LE(spread(), 10);
  EXPECT_EQ(totals_[0], 500);
}

TEST_F(ThreePacedRanks, AHeadStartIsGivenUpEvenAtOneStepARound) {
  speeds_ = {1, 1, 1};
  head_starts_ = {0, 256, 256};
  Run(120, 0.2F);
  EXPECT_LE(spread(), 10);
}

TEST_F(ThreePacedRanks, ALeadFromBeforeTheDataDifferedIsGivenUp) {
  Run(50, 0);
  ASSERT_GT(spread(), 300);
  Run(200, 0.3F);
  EXPECT_LE(spread(), 10);
}

TEST_F(ThreePacedRanks, AShortSpellOfAgreementSetsNoRankFree) {
  Run(100, 0.1F);
  ASSERT_TRUE(disagree());
  Run(14, 0);
  EXPECT_LE(spread(), 10);
  Run(100, 0);
  EXPECT_GT(spread(), 100);
}

TEST_F(ThreePacedRanks, RanksThatHaveClearlyDifferedStayInStepWhenNoiseHidesIt) {
  Run(100, 0.5F);
  Run(200, 0);
  EXPECT_LE(spread(), 10);
}

TEST_F(ThreePacedRanks, RoundsOfAFixedLengthGetNoAdvice) {
  follows_link_ = false;
  Run(40, 0.2F);
  EXPECT_TRUE(disagree());
  EXPECT_EQ(totals_[1], 800);
}

}  // namespace
}  // namespace gradwire::server
