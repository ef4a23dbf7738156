#include "worker/client/exchange/recovery.h"

#include "tests/support/checks.h"

namespace gradwire::client {
namespace {

using testing::HasSubstr;

// It was saved after round 5, and before its next push.
const Saved kCheckpoint = {.provenance = Provenance::kCheckpoint, .version = 5, .pushed_round = 5};

v1::Opened ServerAt(uint64_t version, uint64_t counted_round, uint64_t oldest_result = 1) {
  v1::Opened opened;
  opened.set_version(version);
  opened.set_counted_round(counted_round);
  opened.set_oldest_result(oldest_result);
  return opened;
}

TEST(Recover, ACheckpointThatIsUpToDateResumesExactly) {
  const Recovery recovery = Recover(kCheckpoint, ServerAt(5, 5));
  EXPECT_TRUE(recovery.own && recovery.resumes && recovery.keeps_pushes);
  EXPECT_EQ(recovery.version, 5);
}

TEST(Recover, ACheckpointKeepsItsResidualWhileOnlyOthersHaveGoneOn) {
  const Recovery recovery = Recover(kCheckpoint, ServerAt(9, 5));
  EXPECT_TRUE(recovery.own);
  EXPECT_FALSE(recovery.resumes);
}

TEST(Recover, AResidualThatALaterProcessHasSentIsNotSentAgain) {
  const Recovery recovery = Recover(kCheckpoint, ServerAt(9, 8));
  EXPECT_TRUE(recovery.overtaken);
  EXPECT_FALSE(recovery.own || recovery.keeps_pushes);
}

TEST(Recover, ARepeatableRunRepeatsItsPushesWhileTheServerHasTheResults) {
  Saved saved = kCheckpoint;
  saved.repeatable = true;
  const Recovery in_time = Recover(saved, ServerAt(9, 8, /*oldest_result=*/6));
  EXPECT_TRUE(in_time.resumes);
  EXPECT_EQ(in_time.repeats_until, 8);
  const Recovery too_late = Recover(saved, ServerAt(9, 8, /*oldest_result=*/7));
  EXPECT_FALSE(too_late.own);
  EXPECT_THAT(too_late.notice, HasSubstr("no longer has the result of round 6"));
}

TEST(Recover, NothingUnsentOutlivesARollbackOrPassesToAnotherRank) {
  for (bool Saved::* const cause : {&Saved::rolled_back, &Saved::of_another_rank}) {
    Saved saved = kCheckpoint;
    saved.*cause = true;
    EXPECT_FALSE(Recover(saved, ServerAt(5, 5)).own);
  }
}

TEST(Recover, WeightsOfAnotherJobGiveWayToOtherFirstWeights) {
  const Saved saved = {.provenance = Provenance::kOtherJob, .checksum = 1};
  v1::Opened opened = ServerAt(3, 0);
  opened.set_initial_checksum(1);
  EXPECT_FALSE(Recover(saved, opened).superseded);
  opened.set_initial_checksum(2);
  EXPECT_TRUE(Recover(saved, opened).superseded);
}

}  // namespace
}  // namespace gradwire::client
