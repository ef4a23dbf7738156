// The receiving end of a resumable transfer, the same in a worker and in the server. It outlives
// streams, so that a payload goes on where it broke off.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/formats/archive.h"
#include "common/rpc/chunks.h"
#include "gradwire/v1/exchange.pb.h"

namespace gradwire {

// The CRC32C of the payload that a head announces, if it gives one.
inline std::optional<uint32_t> DigestOf(const v1::RunRequest& head) {
  if (head.has_first_weights()) return head.first_weights().digest();
  if (head.has_push() && !head.push().inquiry()) return head.push().digest();
  return std::nullopt;
}

template <typename Message>
std::optional<uint32_t> DigestOf(const Message& head) {
  return head.has_digest() ? std::optional(head.digest()) : std::nullopt;
}

// Leaves out of `message` what its receiver has said it holds. That applies to a stream's first
// payload only, so `partial` is then cleared.
template <typename Message>
void ResumeFrom(v1::Partial& partial, Whole<Message>& message) {
  const std::optional<uint32_t> digest = DigestOf(message.head);
  if (!digest) return;
  if (*digest == partial.digest() && partial.bytes() <= message.bytes().size()) {
    message.head.set_offset(partial.bytes());
  }
  partial.Clear();
}

// Not thread-safe.
template <typename Message>
class IncomingTransfer {
 public:
  bool in_progress() const { return assembler_.in_progress(); }
  const Message& head() const { return assembler_.head(); }
  // Of the payload in progress, or else of the last.
  uint64_t total_bytes() const { return total_bytes_; }
  uint64_t received_bytes() const {
    return whole_ ? total_bytes_ : assembler_.received_bytes() + start_.size();
  }

  // What the sender can leave out.
  v1::Partial partial() const {
    v1::Partial partial;
    partial.set_digest(digest_);
    partial.set_bytes(received_bytes());
    return partial;
  }

  // Returns the whole once it has arrived and matches its digest. Call Assembler::CheckLength on a
  // head first. A whole payload is kept too, until the next or until Forget.
  absl::StatusOr<std::optional<Whole<Message>>> Add(Message chunk) {
    std::string start;
    if (!in_progress()) {
      const std::optional<uint32_t> digest = DigestOf(chunk);
      const uint64_t length = chunk.offset() + chunk.data().size() + chunk.more_bytes();
      if (!digest) {
        if (chunk.head_case() == Message::HEAD_NOT_SET)
          return Invalid("a message has no known head");
        if (length != 0) return Invalid("this message takes no payload");
        return Whole<Message>{std::move(chunk)};
      }
      if (chunk.offset() == 0) {
        Forget();
        digest_ = *digest;
        total_bytes_ = length;
      } else if (*digest != digest_ || length != total_bytes_ ||
                 chunk.offset() != received_bytes()) {
        Forget();
        return absl::UnavailableError("a payload goes on from bytes that are not here");
      } else if (whole_) {
        return Whole<Message>{std::move(chunk), whole_};
      }
      start.swap(start_);
    }
    ABSL_ASSIGN_OR_RETURN(auto whole, assembler_.Add(std::move(chunk), std::move(start)));
    if (!whole) return whole;
    if (Crc32c(whole->bytes()) != digest_) {
      Forget();
      return Damaged("bad payload: it does not match its digest");
    }
    whole_ = whole->payload;
    return whole;
  }

  // The stream has ended.
  void Interrupt() {
    if (in_progress()) start_ = assembler_.Interrupt();
  }

  void Forget() {
    assembler_.Interrupt();
    std::string().swap(start_);
    whole_ = nullptr;
    total_bytes_ = digest_ = 0;
  }

 private:
  Assembler<Message> assembler_;
  uint32_t digest_ = 0;
  uint64_t total_bytes_ = 0;
  std::string start_;  // Of a payload that was interrupted.
  SharedBytes whole_;
};

}  // namespace gradwire
