// The threads that move letters, so that a worker sends to all its neighbours at once, and goes on
// sending after its call has returned.
#pragma once

#include <atomic>
#include <deque>
#include <thread>

#include "common/rpc/mailbox.h"
#include "worker/client/session/counted_stream.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Delivers letters to one rank in order, each again and again until it is confirmed. Thread-safe.
class PeerSender {
 public:
  // `endpoint` is the receiver's own, or the server's if `kind` is kRelay. `session` outlives it.
  PeerSender(Session& session, Endpoint endpoint, TrafficKind kind, uint32_t receiver);
  ~PeerSender();

  void Post(PeerMessage message);
  // Waits up to `slice` for at most `count` letters to be unconfirmed, and says whether they are.
  bool AwaitBacklog(size_t count, absl::Duration slice) const;
  // Why the last try failed; OK if it did not.
  absl::Status trouble() const;

 private:
  void Work();
  absl::Status Deliver(const PeerMessage& message, Deadline& deadline);

  Session& session_;
  const Endpoint endpoint_;
  const TrafficKind kind_;
  const uint32_t receiver_;
  std::unique_ptr<CountedStream<v1::DeliverRequest, v1::DeliverResponse>> stream_;

  mutable absl::Mutex mutex_;
  std::deque<PeerMessage> backlog_ ABSL_GUARDED_BY(mutex_);
  absl::Status trouble_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

// Brings one rank's letters from the server's mailbox into this worker's.
class RelayReceiver {
 public:
  // The arguments outlive it.
  RelayReceiver(Session& session, Mailbox& mailbox, uint32_t sender);

  // Lets it end without being waited for yet.
  void Stop() { thread_.request_stop(); }

 private:
  absl::Status Collect(Deadline& deadline);

  Session& session_;
  Mailbox& mailbox_;
  const uint32_t sender_;
  Stamp collected_;
  std::optional<PeerMessage> in_hand_;
  std::jthread thread_;
};

}  // namespace gradwire::client
