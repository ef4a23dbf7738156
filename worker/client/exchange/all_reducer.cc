#include "worker/client/exchange/all_reducer.h"

#include <cfloat>
#include <utility>

#include "common/compression/error_feedback.h"
#include "common/round/vectors.h"
#include "google/protobuf/util/message_differencer.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire::client {

AllReducer::AllReducer(const std::shared_ptr<Session>& session)
    : session_(*session),
      client_(session->join(), kAllReduceExchange, {ExchangeKind::kReduce}, session->meter()),
      io_(session, client_) {}

absl::Status AllReducer::Submit(OutgoingPush push, const Layout& layout) {
  if (const std::optional<OutgoingPush>& unanswered = client_.push()) {
    push.head.set_round(unanswered->head.round());
    push.head.set_sequence(unanswered->head.sequence());
    if (google::protobuf::util::MessageDifferencer::Equals(push.head, unanswered->head))
      return absl::OkStatus();
    in_step_ = false;
  }
  if (!in_step_) {
    client_.Reset(client_.version());
    client_.Open();
    ABSL_RETURN_IF_ERROR(io_.Wait());
    client_.SkipTo(client_.opened().version());
    sequence_ = std::max(sequence_, client_.opened().counted_sequence());
    in_step_ = true;
  }
  push.head.set_round(client_.version() + 1);
  push.head.set_sequence(++sequence_);
  client_.Push(std::move(push), MaxPayloadBytes(layout));
  return absl::OkStatus();
}

absl::Status AllReducer::Reduce(MutableTensorView values, const Layout& layout) {
  const CallScope call = session_.EnterCall();
  CodecTimer timer(session_.meter());
  const auto payload = [&]() -> absl::StatusOr<Encoded> {
    ABSL_RETURN_IF_ERROR(ValidateLayout(layout));
    ABSL_RETURN_IF_ERROR(CheckFits(layout[0], values));
    const Update update = {values};
    if (const absl::Status finite = update.Check(DBL_MAX); !finite.ok())
      return AsBadUpdate(InTensor(layout[0], finite));
    return Encode({ErrorFeedback(Dense(), values.size).CompressChecked(update, {})}, layout,
                  Coding::kGolomb);
  }();
  v1::Push head;
  if (payload.ok()) {
    *head.mutable_layout() = ToProto(layout);
  } else {
    // The other ranks are waiting, and should hear why.
    head.set_skip_reason(PlainLine(payload.status().message()));
  }
  const OutgoingPush push =
      client_.MakePush(std::move(head), payload.value_or(Encoded{Share("")}), layout);
  absl::Status finished;
  std::optional<AnsweredPush> answer;
  do {
    // The others have had all-reduces of their own while this rank waited in Finish.
    if (answer) {
      client_.TakeArrivals();
      client_.SkipTo(answer->result->excused_until());
    }
    finished = timer.Without([&]() -> absl::Status {
      ABSL_RETURN_IF_ERROR(Submit(push, layout));
      return io_.Wait();
    });
    answer = finished.ok() ? client_.TakeAnswer() : std::nullopt;
  } while (answer && answer->result->excused_until() > 0);
  const auto arrivals = client_.TakeArrivals();
  if (answer && answer->result->expired()) finished = client_.SkipExpired(*answer->result);
  ABSL_RETURN_IF_ERROR(payload.status());
  ABSL_RETURN_IF_ERROR(finished);
  if (answer->result->has_skip_reason()) {
    return Refused("the all-reduce was called off: ", answer->result->skip_reason());
  }
  ABSL_ASSIGN_OR_RETURN(const auto mean, client_.DecodeResult(arrivals.back().payload, layout));
  Expand(mean[0], values);
  return absl::OkStatus();
}

}  // namespace gradwire::client
