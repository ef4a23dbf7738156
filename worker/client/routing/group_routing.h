// Sinkhorn's collective steps as meetings on the server.
#pragma once

#include "common/sinkhorn/collective.h"
#include "proto/convert.h"
#include "worker/client/session/meeting.h"

namespace gradwire::client {

// Not thread-safe.
class GroupRouting : public sinkhorn::Collective {
 public:
  explicit GroupRouting(Session& session)
      : meeting_(session, v1::TOPIC_ROUTING), rank_(static_cast<int>(session.join().rank())) {}

  int rank() const override { return rank_; }

  absl::StatusOr<sinkhorn::Share> Combine(const sinkhorn::Share& mine) override {
    v1::MeetRequest request;
    *request.mutable_share() = ToProto(mine);
    ABSL_ASSIGN_OR_RETURN(const v1::MeetResponse response, meeting_.Attend(std::move(request)));
    const auto& values = response.share().values();
    const bool allots = mine.terms.combination == sinkhorn::Combination::kAllot;
    if (static_cast<size_t>(values.size()) !=
        (allots ? 4 * mine.terms.experts : mine.values.size())) {
      return Damaged("the server's sums do not fit this rank's");
    }
    return sinkhorn::Share{mine.terms, response.share().tokens(), {values.begin(), values.end()}};
  }

  absl::Status Refuse(const absl::Status& cause) override { return meeting_.Fail(cause); }

 private:
  Meeting meeting_;
  int rank_;
};

}  // namespace gradwire::client
