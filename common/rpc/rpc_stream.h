// A blocking gRPC stream whose every wait has a deadline and can be interrupted.
#pragma once

#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "common/rpc/channel.h"
#include "common/rpc/deadline.h"
#include "common/rpc/endpoint.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"

namespace gradwire {

// A call returns the stream's final status if that has ended, or else the deadline's. A Read that
// ran out of deadline may be tried again; after any other error, only destroy the stream.
template <typename Out, typename In>
class RpcStream {
 public:
  RpcStream(const Endpoint& endpoint, absl::Duration keepalive, const char* method)
      : stub_(endpoint.NewChannel(keepalive)) {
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

  absl::Status Write(const Out& message, Deadline& deadline) {
    call_->Write(message, this);
    return Complete(deadline);
  }

  // The next call must be Read.
  void StartRead() {
    if (!std::exchange(reading_, true)) call_->Read(&incoming_, this);
  }

  absl::StatusOr<In> Read(Deadline& deadline) {
    StartRead();
    ABSL_RETURN_IF_ERROR(Complete(deadline));
    reading_ = false;
    return std::exchange(incoming_, {});
  }

 private:
  // Waits for the operation in progress. If that fails, the call's status says why.
  absl::Status Complete(Deadline& deadline) {
    while (true) {
      void* tag = nullptr;
      bool ok = false;
      const gpr_timespec until = gpr_time_add(
          gpr_now(GPR_CLOCK_MONOTONIC),
          gpr_time_from_micros(absl::ToInt64Microseconds(deadline.Slice()), GPR_TIMESPAN));
      if (queue_.AsyncNext(&tag, &ok, until) != grpc::CompletionQueue::GOT_EVENT) {
        if (!deadline.Continue()) return deadline.ended();
      } else if (finishing_) {
        return status_.ok() ? absl::UnavailableError("the server ended the stream")
                            : FromGrpc(status_);
      } else if (ok) {
        return absl::OkStatus();
      } else {
        finishing_ = true;
        call_->Finish(&status_, this);
      }
    }
  }

  grpc::TemplatedGenericStub<Out, In> stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Out, In>> call_;
  In incoming_;
  grpc::Status status_;
  bool reading_ = false;
  bool finishing_ = false;
};

}  // namespace gradwire
