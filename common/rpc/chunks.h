// Carrying a payload of any length in messages that have `data` and `more_bytes` fields.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "common/base/errors.h"
#include "common/codec/payload.h"

namespace gradwire {

inline constexpr size_t kChunkBytes = size_t{1} << 20;

// Fewer bytes are quicker to copy than to share.
inline constexpr size_t kLeastBytesToShare = 32 << 10;

// `part` of `owner`. A large part is not copied, here or on its way to the socket.
inline absl::Cord CordOf(const SharedBytes& owner, std::string_view part) {
  return part.size() < kLeastBytesToShare ? absl::Cord(part)
                                          : absl::MakeCordFromExternal(part, [owner] {});
}

// A head with its whole payload, which is null if there is none.
template <typename Message>
struct Whole {
  Message head;
  SharedBytes payload = nullptr;

  std::string_view bytes() const { return payload ? *payload : std::string_view(); }
};

// Sizes the chunks of one stream so that each takes about a tenth of a second. gRPC shows only
// whole messages, so that is how finely progress is seen, and the most that a cut can waste.
class ChunkSizer {
 public:
  static constexpr size_t kLeastBytes = 8 << 10;

  size_t chunk_bytes() const { return chunk_bytes_; }

  void NoteSent(size_t bytes, absl::Time now) {
    // Buffers on the way take the first bytes at any speed.
    constexpr uint64_t kMostInFlight = 16 << 20;
    if (unconfirmed_bytes_ == 0) since_ = now;
    unconfirmed_bytes_ += bytes;
    if (unconfirmed_bytes_ <= kMostInFlight) return;
    chunk_bytes_ = std::max(chunk_bytes_, BytesForRate(unconfirmed_bytes_ - kMostInFlight, now));
  }

  // The other end has answered, so all that was sent has arrived.
  void NoteDelivered(absl::Time now) {
    if (unconfirmed_bytes_ > kLeastBytes) chunk_bytes_ = BytesForRate(unconfirmed_bytes_, now);
    unconfirmed_bytes_ = 0;
  }

 private:
  size_t BytesForRate(uint64_t bytes, absl::Time now) const {
    const double tenths = std::max(1e-6, absl::FDivDuration(now - since_, absl::Milliseconds(100)));
    return static_cast<size_t>(
        std::clamp<double>(static_cast<double>(bytes) / tenths, kLeastBytes, kChunkBytes));
  }

  size_t chunk_bytes_ = kLeastBytes;
  uint64_t unconfirmed_bytes_ = 0;
  absl::Time since_;
};

// Leaves out the first `offset` bytes, if the head has such a field.
template <typename Message>
class Splitter {
 public:
  explicit Splitter(Whole<Message> whole) : whole_(std::move(whole)), rest_(whole_.bytes()) {
    if constexpr (requires { whole_.head.offset(); }) rest_.remove_prefix(whole_.head.offset());
  }

  bool started() const { return started_; }
  bool done() const { return started_ && rest_.empty(); }

  // Requires !done().
  Message Next(size_t chunk_bytes = kChunkBytes) {
    Message message = started_ ? Message() : std::move(whole_.head);
    message.set_data(CordOf(whole_.payload, rest_.substr(0, chunk_bytes)));
    rest_.remove_prefix(message.data().size());
    if (!std::exchange(started_, true)) message.set_more_bytes(rest_.size());
    return message;
  }

  // The first chunk has a fixed size, so that the bytes of a head do not depend on timing.
  Message Next(ChunkSizer& sizer, absl::Time now) {
    Message message = Next(started_ ? sizer.chunk_bytes() : ChunkSizer::kLeastBytes);
    sizer.NoteSent(message.data().size(), now);
    return message;
  }

 private:
  Whole<Message> whole_;
  std::string_view rest_;
  bool started_ = false;
};

template <typename Message>
class Assembler {
 public:
  // Whether the next message must be a further chunk.
  bool in_progress() const { return missing_bytes_ > 0; }
  // The head of the payload in progress.
  const Message& head() const { return head_; }
  uint64_t received_bytes() const { return payload_.size(); }

  // Gives up the payload in progress, and returns what it has of it.
  std::string Interrupt() {
    missing_bytes_ = 0;
    return std::exchange(payload_, {});
  }

  // The length of the payload that `first` starts, or an error if it is over `max_bytes`. Call this
  // before Add, which allocates that length.
  static absl::StatusOr<uint64_t> CheckLength(const Message& first, uint64_t max_bytes) {
    if (first.more_bytes() > max_bytes || first.data().size() > max_bytes - first.more_bytes()) {
      return Damaged("bad payload: it is longer than the ", max_bytes, " bytes possible here");
    }
    return first.data().size() + first.more_bytes();
  }

  // Returns the whole once its last chunk has arrived. A head's data follows `start`.
  absl::StatusOr<std::optional<Whole<Message>>> Add(Message message, std::string start = {}) {
    if (in_progress() != (message.head_case() == Message::HEAD_NOT_SET)) {
      return Invalid(in_progress() ? "a payload ended early" : "a message has no known head");
    }
    const absl::Cord data = message.data();
    if (!in_progress()) {
      missing_bytes_ = data.size() + message.more_bytes();
      payload_ = start.empty() ? ReusedString(missing_bytes_) : std::move(start);
      head_ = std::move(message);
      head_.clear_data();
    } else if (data.empty() || data.size() > missing_bytes_) {
      return Invalid("a chunk is empty or runs past the end of its payload");
    }
    for (std::string_view piece : data.Chunks()) payload_.append(piece);
    missing_bytes_ -= data.size();
    if (in_progress()) return std::nullopt;
    return Whole<Message>{std::move(head_), Share(std::exchange(payload_, {}))};
  }

 private:
  Message head_;
  std::string payload_;
  uint64_t missing_bytes_ = 0;
};

}  // namespace gradwire
