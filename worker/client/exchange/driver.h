// Carries out a participant's tasks over gRPC, reconnecting as often as the timeout allows.
#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "worker/client/exchange/exchange_stream.h"
#include "worker/client/exchange/participant.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Not thread-safe.
class Driver {
 public:
  Driver(std::shared_ptr<Session> session, std::string exchange, ExchangeSpec spec);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver();

  // Blocks until the participant is done. After an error the task remains, and Run can go on with
  // it.
  absl::Status Run();
  // Sends the participant's request, and leaves the rest to Run. It fails only if it is interrupted
  // or runs out of time.
  absl::Status Start();
  // Closes the stream, which withdraws a push from its round.
  void Disconnect();

  // Runs `work` and counts its time as the codec's.
  template <typename Work>
  absl::Status Timed(Work work) {
    const Meter::Busy busy(session_->meter());
    const absl::Time start = SteadyNow();
    absl::Status status = work();
    const double seconds = SecondsSince(start);
    codec_seconds_ += seconds;
    session_->meter().Update([&](Stats& stats) { stats.codec_seconds += seconds; });
    return status;
  }

  Participant& participant() { return participant_; }
  const Participant& participant() const { return participant_; }
  const std::string& exchange() const { return exchange_; }
  Session& session() const { return *session_; }

 private:
  absl::Status RunWithRetries();
  absl::Status Converse(Deadline& deadline);
  absl::StatusOr<Whole<v1::RunResponse>> Receive(Deadline& deadline);
  v1::ExchangeInfo AskServer() const;

  std::shared_ptr<Session> session_;
  std::string exchange_;
  Participant participant_;
  std::unique_ptr<ExchangeStream> stream_;
  bool answered_ = false;  // Whether the server has spoken on this stream.
  std::string awaited_;    // Who held things up when the last wait timed out.
  double codec_seconds_ = 0;
};

}  // namespace gradwire::client
