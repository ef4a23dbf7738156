// One connection's stream, whose messages are counted, and which carries payloads as chunks.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "common/rpc/chunks.h"
#include "common/rpc/rpc_stream.h"
#include "worker/client/session/meter.h"

namespace gradwire::client {

// Every chunk but a payload's last renews the deadline, so the timeout does not limit its size.
// Errors are as for RpcStream.
template <typename Out, typename In>
class CountedStream {
 public:
  // `kind` is for messages that have no KindOf.
  CountedStream(const Endpoint& endpoint, absl::Duration keepalive, const char* method,
                Meter& meter, TrafficKind kind)
      : stream_(endpoint, keepalive, method), meter_(meter), kind_(kind) {}

  absl::Status Write(const Out& message, Deadline& deadline) {
    return WriteAs(kind_, message, deadline);
  }

  absl::StatusOr<In> Read(Deadline& deadline) {
    ABSL_ASSIGN_OR_RETURN(In message, stream_.Read(deadline));
    meter_.CountMessage(Direction::kDown, kind_, message.ByteSizeLong());
    return message;
  }

  absl::Status Send(Whole<Out> message, Deadline& deadline) {
    const TrafficKind kind = KindFor(message.head);
    for (Splitter chunks(std::move(message)); !chunks.done();) {
      ABSL_RETURN_IF_ERROR(WriteAs(kind, chunks.Next(), deadline));
      if (!chunks.done()) deadline.NoteProgress();
    }
    return absl::OkStatus();
  }

  // Lets the answer's first chunk come in before anyone waits for it.
  void Expect() { stream_.StartRead(); }

  // `on_head` sees the first chunk of a response that has several.
  absl::StatusOr<Whole<In>> Receive(uint64_t max_payload_bytes, Deadline& deadline,
                                    const std::function<void(const In&)>& on_head = nullptr) {
    while (true) {
      ABSL_ASSIGN_OR_RETURN(In chunk, stream_.Read(deadline));
      const bool first = !assembler_.in_progress();
      const size_t bytes = chunk.ByteSizeLong();
      received_bytes_ = (first ? 0 : received_bytes_) + bytes;
      meter_.CountMessage(Direction::kDown, KindFor(first ? chunk : assembler_.head()), bytes);
      if (first) ABSL_RETURN_IF_ERROR(assembler_.CheckLength(chunk, max_payload_bytes).status());
      ABSL_ASSIGN_OR_RETURN(auto whole, assembler_.Add(std::move(chunk)));
      if (whole) return *std::move(whole);
      if (first && on_head) on_head(assembler_.head());
      deadline.NoteProgress();
    }
  }

  // The serialized size of the last message received.
  uint64_t received_bytes() const { return received_bytes_; }

 private:
  template <typename Message>
  TrafficKind KindFor([[maybe_unused]] const Message& head) const {
    if constexpr (requires { KindOf(head); }) {
      return KindOf(head);
    } else {
      return kind_;
    }
  }

  absl::Status WriteAs(TrafficKind kind, const Out& message, Deadline& deadline) {
    ABSL_RETURN_IF_ERROR(stream_.Write(message, deadline));
    meter_.CountMessage(Direction::kUp, kind, message.ByteSizeLong());
    return absl::OkStatus();
  }

  RpcStream<Out, In> stream_;
  Meter& meter_;
  TrafficKind kind_;
  Assembler<In> assembler_;
  uint64_t received_bytes_ = 0;
};

}  // namespace gradwire::client
