// One connection's stream to an exchange: whole messages in and out, as counted chunks.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "gradwire/v1/exchange.grpc.pb.h"
#include "proto/chunks.h"
#include "worker/client/meter.h"
#include "worker/client/rpc_stream.h"

namespace gradwire::client {

// Every chunk but a payload's last renews the patience, so the timeout does not limit its size.
// Errors are as for RpcStream.
class ExchangeStream {
 public:
  ExchangeStream(const Endpoint& endpoint, absl::Duration keepalive, Meter& meter)
      : stream_(endpoint, keepalive, "/gradwire.v1.ExchangeService/Run"), meter_(meter) {}

  absl::Status Send(Whole<v1::RunRequest> message, Patience& patience) {
    const TrafficKind kind = KindOf(message.head);
    for (Splitter chunks(std::move(message)); !chunks.done();) {
      const v1::RunRequest chunk = chunks.Next();
      ABSL_RETURN_IF_ERROR(stream_.Write(chunk, patience));
      meter_.CountMessage(Direction::kUp, kind, chunk.ByteSizeLong());
      if (!chunks.done()) patience.NoteProgress();
    }
    return absl::OkStatus();
  }

  // `on_head` sees the first chunk of a response that has several.
  absl::StatusOr<Whole<v1::RunResponse>> Receive(
      uint64_t max_payload_bytes, Patience& patience,
      const std::function<void(const v1::RunResponse&)>& on_head = nullptr) {
    while (true) {
      ABSL_ASSIGN_OR_RETURN(v1::RunResponse chunk, stream_.Read(patience));
      const bool first = !assembler_.in_progress();
      const size_t bytes = chunk.ByteSizeLong();
      received_bytes_ = (first ? 0 : received_bytes_) + bytes;
      meter_.CountMessage(Direction::kDown, KindOf(first ? chunk : assembler_.head()), bytes);
      if (first) ABSL_RETURN_IF_ERROR(assembler_.CheckLength(chunk, max_payload_bytes).status());
      ABSL_ASSIGN_OR_RETURN(auto whole, assembler_.Add(std::move(chunk)));
      if (whole) return *std::move(whole);
      if (first && on_head) on_head(assembler_.head());
      patience.NoteProgress();
    }
  }

  // The serialized size of the last message received.
  uint64_t received_bytes() const { return received_bytes_; }

 private:
  RpcStream<v1::RunRequest, v1::RunResponse> stream_;
  Meter& meter_;
  Assembler<v1::RunResponse> assembler_;
  uint64_t received_bytes_ = 0;
};

}  // namespace gradwire::client
