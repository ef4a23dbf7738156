// Letters between ranks, on their way. A worker keeps one for its own letters, and the server one a
// job for the workers that cannot accept connections.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/codec/payload.h"
#include "gradwire/v1/neighbors.pb.h"

namespace gradwire {

// An epoch and a step. A sender's letters come in this order.
using Stamp = std::pair<uint64_t, uint64_t>;

struct PeerMessage {
  v1::Letter letter;
  SharedBytes payload;

  Stamp stamp() const { return {letter.epoch(), letter.step()}; }
};

// The longest payload that a letter can have. Refuses one that describes no tensor.
absl::StatusOr<uint64_t> MaxLetterBytes(const v1::Letter& letter);

// Holds one message for each sender and receiver, since a sender waits until the last is confirmed.
// Thread-safe. Callbacks run on the caller's thread, without the lock.
class Mailbox {
 public:
  using Pair = std::pair<uint32_t, uint32_t>;  // The sender, then the receiver.

  // `confirmed` runs once the receiver has the message, which for a repeat may be at once. It is
  // dropped if another message takes this one's place.
  void Put(Pair pair, const PeerMessage& message, std::function<void()> confirmed);

  // Gives `receive` the message that is held or comes next, and goes on holding it. A later call
  // takes the place of one that still waits.
  void Await(Pair pair, std::function<void(const PeerMessage&)> receive);

  // Says that the receiver has every letter up to `stamp`.
  void Confirm(Pair pair, Stamp stamp);

  void Clear();

 private:
  struct Channel {
    std::optional<PeerMessage> message;
    std::function<void()> confirmed;
    std::function<void(const PeerMessage&)> receive;
    Stamp received;
  };

  absl::Mutex mutex_;
  std::map<Pair, Channel> channels_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire
