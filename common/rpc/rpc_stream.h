// A client's gRPC stream. It can be polled, and its every wait has a deadline and can be
// interrupted.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "common/rpc/channel.h"
#include "common/rpc/chunks.h"
#include "common/rpc/deadline.h"
#include "common/rpc/endpoint.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"

namespace gradwire {

// A call returns the stream's final status if that has ended, or else the deadline's. After an
// error, only destroy the stream. Not thread-safe.
template <typename Out, typename In>
class RpcStream {
 public:
  RpcStream(const Endpoint& endpoint, absl::Duration keepalive, const char* method)
      : stub_(endpoint.NewChannel(keepalive)), black_holes_(endpoint.black_holes()) {
    endpoint.Authorize(context_);
    // The headers then leave with the first message.
    context_.set_initial_metadata_corked(true);
    call_ = stub_.PrepareCall(&context_, method, &queue_);
    call_->StartCall(nullptr);
  }
  RpcStream(const RpcStream&) = delete;
  RpcStream& operator=(const RpcStream&) = delete;

  ~RpcStream() {
    context_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
    }
  }

  bool can_write() const { return !writing_ && !broken_; }
  // Requires can_write(). The message is serialized at once.
  void StartWrite(const Out& message) {
    writing_ = true;
    call_->Write(message, &writing_);
  }

  // Waits up to `wait` for one event, and returns the message if that was the arrival of one.
  absl::StatusOr<std::optional<In>> Poll(absl::Duration wait) {
    if (!reading_ && !finishing_) {
      reading_ = true;
      call_->Read(&incoming_, &reading_);
    }
    return AwaitEvent(wait);
  }

  absl::Status Write(const Out& message, Deadline& deadline) {
    StartWrite(message);
    // After a failure, only reading to the end gives the call's status.
    while (!can_write()) {
      ABSL_RETURN_IF_ERROR(
          (broken_ ? Poll(deadline.Slice()) : AwaitEvent(deadline.Slice())).status());
      if (!can_write()) ABSL_RETURN_IF_ERROR(MayWaitOn(deadline));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<In> Read(Deadline& deadline) {
    while (true) {
      ABSL_ASSIGN_OR_RETURN(std::optional<In> message, Poll(deadline.Slice()));
      if (message) return *std::move(message);
      ABSL_RETURN_IF_ERROR(MayWaitOn(deadline));
    }
  }

  // In these two, each chunk that gets further than before renews the deadline, so the timeout does
  // not limit a payload's size. `next` cuts a chunk, and `moved` sees it once it has gone or come.
  absl::Status Send(Whole<Out> message, Deadline& deadline,
                    absl::FunctionRef<Out(Splitter<Out>&)> next,
                    absl::FunctionRef<void(const Out&)> moved) {
    for (Splitter chunks(std::move(message)); !chunks.done();) {
      if (chunks.started() && !deadline.Continue()) return deadline.ended();
      const Out chunk = next(chunks);
      ABSL_RETURN_IF_ERROR(Write(chunk, deadline));
      moved(chunk);
      if (!chunks.done()) deadline.NoteProgress();
    }
    return absl::OkStatus();
  }

  // `receiver` is an Assembler, or an IncomingTransfer if the payload can be resumed.
  template <typename Receiver>
  absl::StatusOr<Whole<In>> Receive(Receiver& receiver, uint64_t max_payload_bytes,
                                    Deadline& deadline, absl::FunctionRef<void(const In&)> moved) {
    while (true) {
      ABSL_ASSIGN_OR_RETURN(In chunk, Read(deadline));
      moved(chunk);
      if (!receiver.in_progress()) {
        ABSL_RETURN_IF_ERROR(Assembler<In>::CheckLength(chunk, max_payload_bytes).status());
      } else if constexpr (requires { receiver.partial(); }) {
        deadline.Renew();
      }
      ABSL_ASSIGN_OR_RETURN(auto whole, receiver.Add(std::move(chunk)));
      if (whole) return *std::move(whole);
      if constexpr (!requires { receiver.partial(); }) deadline.NoteProgress();
      if (!deadline.Continue()) return deadline.ended();
    }
  }

 private:
  absl::Status MayWaitOn(Deadline& deadline) const {
    if (!deadline.Continue()) return deadline.ended();
    return *black_holes_ == black_holes_before_
               ? absl::OkStatus()
               : absl::UnavailableError("the link has swallowed its traffic");
  }

  absl::StatusOr<std::optional<In>> AwaitEvent(absl::Duration wait) {
    void* tag = nullptr;
    bool ok = false;
    const gpr_timespec until = gpr_time_add(
        gpr_now(GPR_CLOCK_MONOTONIC),
        gpr_time_from_micros(absl::ToInt64Microseconds(std::max(wait, absl::ZeroDuration())),
                             GPR_TIMESPAN));
    if (queue_.AsyncNext(&tag, &ok, until) != grpc::CompletionQueue::GOT_EVENT) return std::nullopt;
    if (tag == &finishing_) {
      return status_.ok() ? absl::UnavailableError("the server ended the stream")
                          : FromGrpc(status_, context_);
    }
    *static_cast<bool*>(tag) = false;
    broken_ |= !ok;
    if (tag != &reading_) return std::nullopt;
    if (ok) return std::exchange(incoming_, {});
    finishing_ = true;
    call_->Finish(&status_, &finishing_);
    return AwaitEvent(wait);
  }

  grpc::TemplatedGenericStub<Out, In> stub_;
  const std::shared_ptr<const std::atomic<uint64_t>> black_holes_;
  const uint64_t black_holes_before_ = *black_holes_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Out, In>> call_;
  In incoming_;
  grpc::Status status_;
  // The operations under way, each of which has its flag as its tag.
  bool writing_ = false;
  bool reading_ = false;
  bool finishing_ = false;
  bool broken_ = false;
};

}  // namespace gradwire
