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

struct Parcel {
  v1::Letter letter;
  SharedBytes payload;

  Stamp stamp() const { return {letter.epoch(), letter.step()}; }
};

// The longest payload that a letter can have. Refuses one that describes no tensor.
absl::StatusOr<uint64_t> MaxLetterBytes(const v1::Letter& letter);

// Holds one parcel for each sender and receiver, since a sender waits until the last is confirmed.
// Thread-safe. Callbacks run on the caller's thread, without the lock.
class Mailbox {
 public:
  using Pair = std::pair<uint32_t, uint32_t>;  // The sender, then the receiver.

  // `confirmed` runs once the receiver has the parcel, which for a repeat may be at once. It is
  // dropped if another parcel takes this one's place.
  void Put(Pair pair, const Parcel& parcel, std::function<void()> confirmed);

  // Gives `receive` the parcel that is held or comes next, and goes on holding it. A later call
  // takes the place of one that still waits.
  void Await(Pair pair, std::function<void(const Parcel&)> receive);

  // Says that the receiver has every letter up to `stamp`.
  void Confirm(Pair pair, Stamp stamp);

  void Clear();

 private:
  struct Pigeonhole {
    std::optional<Parcel> parcel;
    std::function<void()> confirmed;
    std::function<void(const Parcel&)> receive;
    Stamp received;
  };

  absl::Mutex mutex_;
  std::map<Pair, Pigeonhole> holes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire
