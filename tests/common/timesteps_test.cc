#include "gradwire/timesteps.h"
#include "tests/support/checks.h"

namespace gradwire {
namespace {

// Counts the equally likely outcomes of every rank's draw that give each timestep.
std::vector<int> Coverage(TimestepOptions options) {
  std::vector<int> outcomes(options.count);
  const TimestepSampler::Band first = TimestepSampler::Create(options)->band();
  for (; options.rank < options.world_size; ++*options.rank) {
    const TimestepSampler::Band band = TimestepSampler::Create(options)->band();
    EXPECT_EQ(band.end - band.begin, first.end - first.begin);
    for (int64_t z = band.begin; z < band.end; ++z) ++outcomes.at(z / band.divisor);
  }
  return outcomes;
}

TEST(Timesteps, TheRanksTogetherCoverEachEquallyForEveryWorldSizeUpTo64) {
  for (int ranks = 1; ranks <= 64; ++ranks) {
    for (int partners = 1; partners <= ranks; ++partners) {
      if (ranks % partners != 0) continue;
      for (auto mode :
           {Stratification::kOff, Stratification::kWholeBands, Stratification::kAnyRanks}) {
        for (int64_t count : {1, 7, 60, 250}) {
          const std::vector<int> outcomes = Coverage({count, 0, mode, partners, 0, ranks});
          ASSERT_EQ(outcomes, std::vector<int>(count, outcomes[0])) << ranks << " " << partners;
        }
      }
    }
  }
}

TEST(Timesteps, DrawsWithinABandAreUniform) {
  std::vector<int64_t> draws(30'000);
  TimestepSampler::Create({5, 10, Stratification::kAnyRanks, 1, 1, 3})->Draw(0, draws);
  // Rank 1 of 3 draws z from 5 to 9, and z / 3 is then 1, 2, 2, 2 or 3.
  EXPECT_NEAR(static_cast<double>(std::ranges::count(draws, 11)), 6'000, 300);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(draws, 12)), 18'000, 300);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(draws, 13)), 6'000, 300);
}

}  // namespace
}  // namespace gradwire
