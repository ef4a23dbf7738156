// One rank's side of the meetings of one topic.
#pragma once

#include <memory>

#include "gradwire/v1/meetings.pb.h"
#include "worker/client/session/counted_stream.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Not thread-safe.
class Meeting {
 public:
  // `session` must outlive it.
  Meeting(Session& session, v1::Topic topic);

  // Waits for all ranks, reconnecting as needed. A meeting that failed gives its error.
  absl::StatusOr<v1::MeetResponse> Attend(v1::MeetRequest request);
  // Fails the meeting for all ranks, and returns the error that they get.
  absl::Status Fail(const absl::Status& cause);

 private:
  Session& session_;
  v1::Seat seat_;  // With the last outcome.
  std::unique_ptr<CountedStream<v1::MeetRequest, v1::MeetResponse>> stream_;
};

}  // namespace gradwire::client
