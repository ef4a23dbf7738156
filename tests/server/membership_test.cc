#include "server/jobs/membership.h"

#include <algorithm>
#include <set>

#include "server/jobs/quorum.h"
#include "tests/support/checks.h"

namespace gradwire::server {
namespace {

absl::Time At(double seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); }

RoundDecision Decide(const std::vector<RankState>& ranks, size_t quorum, double now = 0) {
  return DecideRound(ranks, quorum, At(5), At(now));
}

constexpr RankState kPushed = {.pushed = true};
constexpr RankState kComputing = {};

TEST(DecideRound, WaitsForItsQuorumHoweverLongThatTakes) {
  const RoundDecision decision = Decide({kPushed, {Presence::kLeft}, kComputing}, 2, 1e6);
  EXPECT_EQ(decision.reason, RoundReason::kTooFewPushes);
  EXPECT_THAT(decision.missing, ElementsAre(1, 2));
  EXPECT_FALSE(decision.closes());
}

TEST(DecideRound, WaitsForLiveStragglersUntilTheDeadline) {
  const std::vector<RankState> ranks = {kPushed, kComputing, {Presence::kSilent}};
  EXPECT_EQ(Decide(ranks, 1, 4.9).reason, RoundReason::kAwaitingStragglers);
  EXPECT_THAT(Decide(ranks, 1, 4.9).missing, ElementsAre(1));
  EXPECT_EQ(Decide(ranks, 1, 5).reason, RoundReason::kDeadlinePassed);
  EXPECT_TRUE(Decide(ranks, 1, 5).closes());
}

TEST(DecideRound, ClosesAtOnceWhenNobodyElseCanPush) {
  EXPECT_EQ(Decide({kPushed, {.sampled = false}}, 1).reason, RoundReason::kAllPushed);
  for (Presence gone : {Presence::kSilent, Presence::kLeft, Presence::kNeverJoined}) {
    EXPECT_EQ(Decide({kPushed, {gone}}, 1).reason, RoundReason::kRestAreGone);
  }
  EXPECT_FALSE(Decide({kPushed, {Presence::kExpected}}, 1).closes());
}

TEST(SampleRanks, DrawsEveryRankAboutEquallyOften) {
  std::vector<int> draws(10);
  for (uint64_t round = 1; round <= 2000; ++round) {
    std::vector<RankState> ranks(10, {.sampled = false});
    SampleRanks(round, 3, ranks);
    ASSERT_EQ(std::ranges::count(ranks, true, &RankState::sampled), 3);
    for (size_t rank = 0; rank < 10; ++rank) draws[rank] += ranks[rank].sampled ? 1 : 0;
  }
  EXPECT_THAT(draws, testing::Each(testing::AllOf(testing::Gt(520), testing::Lt(680))));
}

TEST(SampleRanks, ReplacesASampledRankThatLeaves) {
  std::vector<RankState> ranks(10, {.sampled = false});
  SampleRanks(1, 3, ranks);
  std::ranges::find(ranks, true, &RankState::sampled)->presence = Presence::kLeft;
  SampleRanks(1, 3, ranks);
  EXPECT_EQ(std::ranges::count(ranks, true, &RankState::sampled), 4);
}

TEST(Membership, ALeaseLastsUntilHeartbeatsStop) {
  Membership members(2, absl::Seconds(10), Membership::Origin::kNew);
  const auto ticket = members.Join(0, 7, At(0)).value();
  EXPECT_THAT(members.Presences(At(9)), ElementsAre(Presence::kLive, Presence::kExpected));
  EXPECT_THAT(members.Presences(At(10)), ElementsAre(Presence::kSilent, Presence::kNeverJoined));
  ASSERT_OK(members.Renew(ticket, At(50)));
  EXPECT_EQ(members.Presences(At(59))[0], Presence::kLive);
  members.Leave(ticket);
  EXPECT_EQ(members.Presences(At(59))[0], Presence::kLeft);
}

TEST(Membership, ARankIsRefusedForGoodOnlyOnceItsHolderProvesAlive) {
  Membership members(1, absl::Seconds(10), Membership::Origin::kNew);
  const auto holder = members.Join(0, 7, At(0)).value();
  EXPECT_TRUE(absl::IsUnavailable(members.Join(0, 8, At(1)).status()));
  ASSERT_OK(members.Renew(holder, At(2)));
  EXPECT_TRUE(absl::IsAlreadyExists(members.Join(0, 8, At(3)).status()));
}

TEST(Membership, AReplacedWorkerIsFencedOff) {
  Membership members(1, absl::Seconds(10), Membership::Origin::kNew);
  const auto frozen = members.Join(0, 7, At(0)).value();
  ASSERT_OK(members.Join(0, 8, At(11)));
  EXPECT_THAT(members.Renew(frozen, At(12)), FailsWith("taken over rank 0"));
  EXPECT_THAT(members.CheckHolder(0, 7), FailsWith("taken over rank 0"));
  members.Leave(frozen);
  EXPECT_EQ(members.Presences(At(12))[0], Presence::kLive);
}

TEST(Membership, FreeRanksAreGivenOutButNotWhileTheirHoldersMayBeReconnecting) {
  Membership fresh(2, absl::Seconds(10), Membership::Origin::kNew);
  EXPECT_EQ(fresh.Join(std::nullopt, 7, At(0)).value().rank, 0);
  EXPECT_EQ(fresh.Join(std::nullopt, 7, At(0)).value().rank, 0);
  EXPECT_EQ(fresh.Join(std::nullopt, 8, At(0)).value().rank, 1);
  EXPECT_THAT(fresh.Join(std::nullopt, 9, At(0)), FailsWith("all 2 ranks are taken"));
  Membership recovered(2, absl::Seconds(10), Membership::Origin::kRecovered);
  EXPECT_FALSE(recovered.Join(std::nullopt, 7, At(0)).ok());
  EXPECT_OK(recovered.Join(std::nullopt, 7, At(10)));
}

}  // namespace
}  // namespace gradwire::server
