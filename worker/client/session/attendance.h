// A worker's Attend streams. Heartbeats do not wait for their answers, so a deep queue on the link
// delays them without spacing them out. A stream that falls silent is kept, and fed, until its
// replacement has been welcomed, since its silence may be only such a queue.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "common/rpc/rpc_stream.h"
#include "common/rpc/silence.h"
#include "gradwire/v1/jobs.pb.h"
#include "worker/client/session/meter.h"

namespace gradwire::client {

// Not thread-safe.
class Attendance {
 public:
  // The references outlive it.
  Attendance(const Endpoint& endpoint, Meter& meter, v1::Join join);

  // Takes in what has arrived, waiting up to `wait` for a welcome or an answer if one is due, and
  // replaces a stream that is broken or silent. An error is the server's refusal, and is final.
  absl::Status Maintain(absl::Duration wait);
  // Sends `report` if it can, and otherwise only the heartbeat that it rides on.
  void Beat(const v1::Report& report);
  // Says goodbye, and waits a moment for the server to have heard it.
  void Leave(v1::Report report);

  bool joining() const { return !current_ || replacement_; }
  bool awaits_answer() const { return current_ && !current_->unanswered.empty(); }
  bool can_report() const { return current_ && current_->rpc.can_write(); }
  // With the rank and the generation, once there has been a welcome.
  const v1::Join& join() const { return join_; }
  const std::optional<v1::Welcome>& welcome() const { return welcome_; }
  absl::Duration lease() const { return absl::Seconds(welcome_ ? welcome_->lease_seconds() : 10); }
  // Why the last try to join failed, and how many have.
  const absl::Status& trouble() const { return trouble_; }
  int failures() const { return failures_; }
  // The least that the last answered heartbeat can have taken.
  absl::Duration round_trip() const { return round_trip_; }
  // When the server last said that another rank is busy.
  absl::Time others_busy_at() const { return others_busy_at_; }

 private:
  struct Stream {
    Stream(const Endpoint& endpoint, absl::Duration keepalive)
        : rpc(endpoint, keepalive, "/gradwire.v1.JobService/Attend") {}

    RpcStream<v1::AttendRequest, v1::AttendResponse> rpc;
    struct Sent {
      absl::Time time;
      size_t bytes;
    };
    std::deque<Sent> unanswered;
    const absl::Time began = SteadyNow();
    bool welcomed = false;
  };

  void Send(Stream& stream, const v1::AttendRequest& request);
  absl::Status Drain(Stream& stream, absl::Duration wait);
  absl::Status OnWelcome(const v1::Welcome& welcome);
  bool IsSilent(const Stream& stream) const;
  void GiveUpReplacement(const absl::Status& cause);

  const Endpoint& endpoint_;
  Meter& meter_;
  v1::Join join_;
  std::optional<v1::Welcome> welcome_;
  std::unique_ptr<Stream> current_;
  std::unique_ptr<Stream> replacement_;
  SilenceLimit silence_{absl::Seconds(5)};
  Backoff backoff_;
  absl::Status trouble_ = absl::UnavailableError("it did not answer");
  int failures_ = 0;
  absl::Time last_look_ = SteadyNow();
  absl::Time awake_since_ = last_look_;
  absl::Duration round_trip_;
  absl::Time others_busy_at_ = absl::InfinitePast();
};

}  // namespace gradwire::client
