#include "worker/client/session/meeting.h"

#include "common/base/random.h"
#include "proto/convert.h"

namespace gradwire::client {

Meeting::Meeting(Session& session, v1::Topic topic) : session_(session) {
  seat_.set_job(session.join().job());
  seat_.set_generation(session.join().generation());
  seat_.set_rank(session.join().rank());
  seat_.set_incarnation(session.join().incarnation());
  seat_.set_topic(topic);
  seat_.set_attempt(RandomId());
}

absl::StatusOr<v1::MeetResponse> Meeting::Attend(v1::MeetRequest request) {
  ABSL_RETURN_IF_ERROR(session_.Check());
  const CallScope call = session_.EnterCall();
  const absl::Time start = SteadyNow();
  request.set_known(seat_.previous().number());
  v1::MeetResponse response;
  // The server keeps the time, so that all ranks get the same error; this allows for its answer.
  constexpr double kAnswerSeconds = 1;
  Deadline deadline = session_.NewDeadline(
      [this] {
        return seat_.topic() == v1::TOPIC_ROLL_CALL
                   ? "waiting for all ranks to start together"
                   : "waiting for all ranks to route or to set the topology";
      },
      session_.options().timeout_seconds + kAnswerSeconds);
  session_.ExcuseBusyRanks(deadline);
  const auto attempt = [&]() -> absl::Status {
    if (!stream_) {
      stream_ = std::make_unique<CountedStream<v1::MeetRequest, v1::MeetResponse>>(
          session_.endpoint(), session_.lease(), "/gradwire.v1.MeetingService/Meet",
          session_.meter(),
          seat_.topic() == v1::TOPIC_ROUTING ? TrafficKind::kRouting : TrafficKind::kControl);
      v1::MeetRequest first;
      *first.mutable_seat() = seat_;
      ABSL_RETURN_IF_ERROR(stream_->Write(first, deadline));
    }
    request.set_wait_seconds(static_cast<float>(
        absl::ToDoubleSeconds(deadline.remaining() - absl::Seconds(kAnswerSeconds))));
    ABSL_RETURN_IF_ERROR(stream_->Write(request, deadline));
    ABSL_ASSIGN_OR_RETURN(response, stream_->Read(deadline));
    return absl::OkStatus();
  };
  absl::Status status = session_.Retry(deadline, attempt, [&] { stream_.reset(); });
  session_.meter().CountWait(SecondsSince(start));
  if (!status.ok()) {
    // The meeting may have finished unseen, and its outcome must not answer the next request.
    seat_.clear_previous();
    seat_.set_attempt(RandomId());
    return status;
  }
  if (response.number() != 0) *seat_.mutable_previous() = response;
  if (response.has_failure()) return FromProto(response.failure());
  return response;
}

absl::Status Meeting::Fail(const absl::Status& cause) {
  v1::MeetRequest request;
  *request.mutable_failure() = ToProto(cause);
  absl::Status status = Attend(std::move(request)).status();
  status.Update(cause);
  return status;
}

}  // namespace gradwire::client
