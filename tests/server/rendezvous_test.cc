#include "server/meetings/rendezvous.h"

#include "tests/support/checks.h"

namespace gradwire::server {
namespace {

// Three ranks, whose meetings add up their shares' tokens.
class ThreeRanks : public testing::Test {
 protected:
  void Arrive(uint32_t rank, uint64_t known, uint64_t tokens, uint64_t attempt = 1) {
    v1::MeetRequest request;
    request.set_known(known);
    request.set_wait_seconds(10);
    request.mutable_share()->set_tokens(tokens);
    const auto answer = [this, rank](const v1::MeetResponse& response) {
      answers_[rank].push_back(response.has_failure() ? response.failure().message()
                                                      : std::to_string(response.share().tokens()));
    };
    rendezvous_.Arrive(rank, {this, attempt, request, nullptr, answer}, start_);
  }

  const absl::Time start_ = absl::UnixEpoch();
  const Membership membership_{3, absl::Seconds(1), Membership::Origin::kNew};
  Rendezvous rendezvous_{
      membership_, 3, [](std::span<const v1::MeetRequest> requests) {
        v1::MeetResponse sum;
        for (const v1::MeetRequest& request : requests) {
          sum.mutable_share()->set_tokens(sum.share().tokens() + request.share().tokens());
        }
        return sum;
      }};
  std::array<std::vector<std::string>, 3> answers_;
};

TEST_F(ThreeRanks, ARequestThatIsSentAgainGetsItsOutcomeAndANewProcessDoesNot) {
  for (uint32_t rank = 0; rank < 3; ++rank) Arrive(rank, 0, rank);
  Arrive(0, 0, 0);
  Arrive(1, 0, 10, /*attempt=*/2);
  EXPECT_THAT(rendezvous_.Missing(), ElementsAre(0, 2));
  Arrive(0, 1, 20);
  Arrive(2, 1, 30);
  Arrive(2, 1, 30);
  EXPECT_THAT(answers_, ElementsAre(ElementsAre("3", "3", "60"), ElementsAre("3", "60"),
                                    ElementsAre("3", "60", "60")));
}

TEST_F(ThreeRanks, AfterARestartOneRankBringsTheOutcomeThatAnotherMissed) {
  Arrive(0, 6, 1);
  v1::MeetResponse previous;
  previous.set_number(7);
  previous.mutable_share()->set_tokens(99);
  rendezvous_.Restore(previous);
  Arrive(2, 6, 1);
  for (uint32_t rank = 0; rank < 3; ++rank) Arrive(rank, 7, 2);
  EXPECT_THAT(answers_,
              ElementsAre(ElementsAre("99", "6"), ElementsAre("6"), ElementsAre("99", "6")));
}

TEST_F(ThreeRanks, AWithdrawnRankIsNamedAtTheDeadlineWhichUsesUpNoMeeting) {
  Arrive(0, 0, 1);
  Arrive(1, 0, 1);
  rendezvous_.Withdraw(1, this);
  Arrive(2, 0, 1);
  rendezvous_.Poll(start_ + absl::Seconds(9));
  EXPECT_THAT(answers_[0], IsEmpty());
  rendezvous_.Poll(start_ + absl::Seconds(10));
  for (uint32_t rank = 0; rank < 3; ++rank) Arrive(rank, 0, 2);
  EXPECT_THAT(answers_[2], ElementsAre(HasSubstr("waiting for rank 1 ("), "6"));
  EXPECT_EQ(answers_[0], answers_[2]);
}

}  // namespace
}  // namespace gradwire::server
