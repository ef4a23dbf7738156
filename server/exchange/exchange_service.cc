#include "server/exchange/exchange_service.h"

#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "proto/convert.h"
#include "server/exchange/exchange_host.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

// Joins chunks into requests, cuts replies into chunks, and counts both.
class RunStream : public ServerStream<v1::RunRequest, v1::RunResponse>, public Peer {
 public:
  using ServerStream::ServerStream;

  void Send(Reply reply) override {
    job_->metrics().CountPayload(Direction::kDown, reply.counts);
    Write(
        [job = job_, kind = KindOf(reply.message.head), catch_up = reply.catch_up,
         chunks = Splitter(std::move(reply.message))]() mutable -> std::optional<v1::RunResponse> {
          if (chunks.done()) return std::nullopt;
          v1::RunResponse chunk = chunks.Next();
          const size_t bytes = chunk.ByteSizeLong();
          job->metrics().CountWire(Direction::kDown, kind, bytes);
          if (catch_up) job->metrics().CountCatchUp(bytes);
          return chunk;
        });
  }

  void Fail(const absl::Status& status) override { Refuse(status); }

 private:
  void OnRequest(v1::RunRequest request) override {
    const absl::Status status = host_ ? Receive(std::move(request)) : Open(std::move(request));
    if (!status.ok()) Refuse(status);
  }

  void OnClosed() override {
    if (host_) host_->Detach(Shared<RunStream>());
  }

  Task ThenReadNext() {
    return [self = Shared<RunStream>()] { self->ReadNext(); };
  }

  absl::Status Open(v1::RunRequest request) {
    if (!request.has_open()) return Invalid("a stream must start with Open");
    const v1::Open& open = request.open();
    ABSL_ASSIGN_OR_RETURN(job_, runtime().jobs.Find(open.job(), open.generation()));
    job_->metrics().CountWire(Direction::kUp, TrafficKind::kControl, request.ByteSizeLong());
    std::optional<ExchangeSpec> spec;
    if (!open.observer()) {
      ABSL_RETURN_IF_ERROR(job_->membership().CheckHolder(open.rank(), open.incarnation()));
      ABSL_ASSIGN_OR_RETURN(spec, FromProto(open.spec()));
      ABSL_RETURN_IF_ERROR(runtime().limits.Check(spec->layout));
      max_payload_bytes_ = MaxPayloadBytes(spec->layout);
    }
    const auto if_missing = spec ? ExchangeHost::IfMissing::kAdd : ExchangeHost::IfMissing::kRefuse;
    ABSL_ASSIGN_OR_RETURN(host_, ExchangeHost::Find(runtime(), job_, open.exchange(), if_missing));
    host_->Open(Shared<RunStream>(), std::move(*request.mutable_open()), std::move(spec),
                ThenReadNext());
    return absl::OkStatus();
  }

  absl::Status ReservePayload(const v1::RunRequest& first) {
    uint64_t max_bytes = max_payload_bytes_;
    if (!first.push().layout().empty()) {
      ABSL_ASSIGN_OR_RETURN(const Layout layout, FromProto(first.push().layout()));
      ABSL_RETURN_IF_ERROR(runtime().limits.Check(layout));
      max_bytes = MaxPayloadBytes(layout);
    }
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, assembler_.CheckLength(first, max_bytes));
    ABSL_ASSIGN_OR_RETURN(payload_memory_, runtime().memory.Reserve(bytes));
    return absl::OkStatus();
  }

  absl::Status Receive(v1::RunRequest chunk) {
    const bool first = !assembler_.in_progress();
    job_->metrics().CountWire(Direction::kUp, KindOf(first ? chunk : assembler_.head()),
                              chunk.ByteSizeLong());
    if (const absl::Status reserved = first ? ReservePayload(chunk) : absl::OkStatus();
        !reserved.ok()) {
      if (chunk.has_push()) job_->metrics().CountRefusedPush();
      return reserved;
    }
    ABSL_ASSIGN_OR_RETURN(auto whole, assembler_.Add(std::move(chunk)));
    if (whole) {
      host_->Handle(this, {*std::move(whole), std::move(payload_memory_)}, ThenReadNext());
    } else {
      ReadNext();
    }
    return absl::OkStatus();
  }

  std::shared_ptr<Job> job_;
  std::shared_ptr<ExchangeHost> host_;
  uint64_t max_payload_bytes_ = 0;
  Assembler<v1::RunRequest> assembler_;
  MemoryBudget::Reservation payload_memory_;
};

}  // namespace

grpc::ServerBidiReactor<v1::RunRequest, v1::RunResponse>* ExchangeService::Run(
    grpc::CallbackServerContext* context) {
  return std::make_shared<RunStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
