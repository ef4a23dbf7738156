// One connection's stream, whose messages are counted, and which carries payloads as chunks.
#pragma once

#include <cstdint>
#include <utility>

#include "common/rpc/chunks.h"
#include "common/rpc/rpc_stream.h"
#include "worker/client/session/meter.h"

namespace gradwire::client {

// Errors are as for RpcStream.
template <typename Out, typename In>
class CountedStream {
 public:
  CountedStream(const Endpoint& endpoint, absl::Duration keepalive, const char* method,
                Meter& meter, TrafficKind kind)
      : stream_(endpoint, keepalive, method), meter_(meter), kind_(kind) {}

  absl::Status Write(const Out& message, Deadline& deadline) {
    ABSL_RETURN_IF_ERROR(stream_.Write(message, deadline));
    CountSent(message);
    return absl::OkStatus();
  }

  absl::StatusOr<In> Read(Deadline& deadline) {
    ABSL_ASSIGN_OR_RETURN(In message, stream_.Read(deadline));
    CountReceived(message);
    return message;
  }

  absl::Status Send(Whole<Out> message, Deadline& deadline) {
    const auto next = [this](Splitter<Out>& chunks) {
      // Replay's chunks renew the lease, and so must come often on a slow link too.
      Out chunk = chunks.Next(kind_ == TrafficKind::kReplay ? sizer_.chunk_bytes() : kChunkBytes);
      sizer_.NoteSent(chunk.data().size(), SteadyNow());
      return chunk;
    };
    return stream_.Send(std::move(message), deadline, next,
                        [this](const Out& chunk) { CountSent(chunk); });
  }

  absl::StatusOr<Whole<In>> Receive(uint64_t max_payload_bytes, Deadline& deadline) {
    return stream_.Receive(assembler_, max_payload_bytes, deadline,
                           [this](const In& chunk) { CountReceived(chunk); });
  }

 private:
  void CountSent(const Out& message) {
    meter_.CountMessage(Direction::kUp, kind_, message.ByteSizeLong());
  }
  void CountReceived(const In& message) {
    sizer_.NoteDelivered(SteadyNow());
    meter_.CountMessage(Direction::kDown, kind_, message.ByteSizeLong());
  }

  RpcStream<Out, In> stream_;
  Meter& meter_;
  TrafficKind kind_;
  Assembler<In> assembler_;
  ChunkSizer sizer_;
};

}  // namespace gradwire::client
