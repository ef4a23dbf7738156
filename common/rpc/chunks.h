// Carrying a payload of any length in messages that have `data` and `more_bytes` fields.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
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

template <typename Message>
class Splitter {
 public:
  explicit Splitter(Whole<Message> whole, size_t chunk_bytes = kChunkBytes)
      : whole_(std::move(whole)), rest_(whole_.bytes()), chunk_bytes_(chunk_bytes) {}

  bool done() const { return started_ && rest_.empty(); }

  // Requires !done().
  Message Next() {
    Message message = started_ ? Message() : std::move(whole_.head);
    message.set_data(CordOf(whole_.payload, rest_.substr(0, chunk_bytes_)));
    rest_.remove_prefix(message.data().size());
    if (!std::exchange(started_, true)) message.set_more_bytes(rest_.size());
    return message;
  }

 private:
  Whole<Message> whole_;
  std::string_view rest_;
  size_t chunk_bytes_;
  bool started_ = false;
};

template <typename Message>
class Assembler {
 public:
  // Whether the next message must be a further chunk.
  bool in_progress() const { return missing_bytes_ > 0; }
  // The head of the payload in progress.
  const Message& head() const { return head_; }

  // The length of the payload that `first` starts, or an error if it is over `max_bytes`. Call this
  // before Add, which allocates that length.
  static absl::StatusOr<uint64_t> CheckLength(const Message& first, uint64_t max_bytes) {
    if (first.more_bytes() > max_bytes || first.data().size() > max_bytes - first.more_bytes()) {
      return Damaged("bad payload: it is longer than the ", max_bytes, " bytes possible here");
    }
    return first.data().size() + first.more_bytes();
  }

  // Returns the whole once its last chunk has arrived.
  absl::StatusOr<std::optional<Whole<Message>>> Add(Message message) {
    if (in_progress() != (message.head_case() == Message::HEAD_NOT_SET)) {
      return Invalid(in_progress() ? "a payload ended early" : "a message has no known head");
    }
    const absl::Cord data = message.data();
    if (!in_progress()) {
      missing_bytes_ = data.size() + message.more_bytes();
      payload_ = ReusedString(missing_bytes_);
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
