// One connection's stream, whose messages are counted, and which carries payloads as chunks.
#pragma once

#include <cstdint>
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
  CountedStream(const Endpoint& endpoint, absl::Duration keepalive, const char* method,
                Meter& meter, TrafficKind kind)
      : stream_(endpoint, keepalive, method), meter_(meter), kind_(kind) {}

  absl::Status Write(const Out& message, Deadline& deadline) {
    ABSL_RETURN_IF_ERROR(stream_.Write(message, deadline));
    meter_.CountMessage(Direction::kUp, kind_, message.ByteSizeLong());
    return absl::OkStatus();
  }

  absl::StatusOr<In> Read(Deadline& deadline) {
    ABSL_ASSIGN_OR_RETURN(In message, stream_.Read(deadline));
    sizer_.NoteDelivered(SteadyNow());
    meter_.CountMessage(Direction::kDown, kind_, message.ByteSizeLong());
    return message;
  }

  absl::Status Send(Whole<Out> message, Deadline& deadline) {
    for (Splitter chunks(std::move(message)); !chunks.done();) {
      // Replay's chunks renew the lease, and so must come often on a slow link too.
      const Out chunk =
          chunks.Next(kind_ == TrafficKind::kReplay ? sizer_.chunk_bytes() : kChunkBytes);
      sizer_.NoteSent(chunk.data().size(), SteadyNow());
      ABSL_RETURN_IF_ERROR(Write(chunk, deadline));
      if (!chunks.done()) deadline.NoteProgress();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Whole<In>> Receive(uint64_t max_payload_bytes, Deadline& deadline) {
    while (true) {
      ABSL_ASSIGN_OR_RETURN(In chunk, Read(deadline));
      if (!assembler_.in_progress())
        ABSL_RETURN_IF_ERROR(assembler_.CheckLength(chunk, max_payload_bytes).status());
      ABSL_ASSIGN_OR_RETURN(auto whole, assembler_.Add(std::move(chunk)));
      if (whole) return *std::move(whole);
      deadline.NoteProgress();
    }
  }

 private:
  RpcStream<Out, In> stream_;
  Meter& meter_;
  TrafficKind kind_;
  Assembler<In> assembler_;
  ChunkSizer sizer_;
};

}  // namespace gradwire::client
