#include "server/exchange/exchange_service.h"

#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "proto/convert.h"
#include "proto/policy.h"
#include "server/exchange/exchange_host.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

// Hands chunks to the exchange, cuts replies into chunks, and counts both.
class RunStream : public ServerStream<v1::RunRequest, v1::RunResponse>, public Peer {
 public:
  using ServerStream::ServerStream;

  void Send(Reply reply) override {
    if (reply.message.head.offset() == 0)
      job_->metrics().CountPayload(Direction::kDown, reply.counts);
    Write(
        [this, kind = KindOf(reply.message.head), catch_up = reply.catch_up,
         chunks = Splitter(std::move(reply.message))]() mutable -> std::optional<v1::RunResponse> {
          if (chunks.done()) return std::nullopt;
          if (chunks.started() && rank_) job_->membership().NoteTransfer(*rank_, SteadyNow());
          const absl::MutexLock lock(sizer_mutex_);
          v1::RunResponse chunk = chunks.Next(sizer_, SteadyNow());
          Count(Direction::kDown, kind, chunk);
          if (catch_up) job_->metrics().CountCatchUp(chunk.ByteSizeLong());
          return chunk;
        });
  }

  void Fail(const absl::Status& status) override { Refuse(status); }

 private:
  void OnRequest(v1::RunRequest request) override {
    if (!host_) {
      if (const absl::Status status = Open(std::move(request)); !status.ok()) Refuse(status);
      return;
    }
    if (request.head_case() != v1::RunRequest::HEAD_NOT_SET) {
      upload_kind_ = KindOf(request);
      const absl::MutexLock lock(sizer_mutex_);
      sizer_.NoteDelivered(SteadyNow());
    }
    Count(Direction::kUp, upload_kind_, request);
    host_->Handle(this, std::move(request), ThenReadNext());
  }

  template <typename Message>
  void Count(Direction direction, TrafficKind kind, const Message& chunk) {
    const size_t framing = FramingBytes(chunk);
    job_->metrics().CountWire(direction, kind, chunk.ByteSizeLong() - framing);
    if (framing > 0) job_->metrics().CountWire(direction, TrafficKind::kControl, framing);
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
    ABSL_RETURN_IF_ERROR(CheckProtocol(open.protocol(), kProtocol));
    ABSL_ASSIGN_OR_RETURN(job_, runtime().jobs.FindOwn(open.job(), open.generation()));
    job_->metrics().CountWire(Direction::kUp, TrafficKind::kControl, request.ByteSizeLong());
    std::optional<ExchangeSpec> spec;
    if (!open.observer()) {
      ABSL_RETURN_IF_ERROR(job_->membership().CheckHolder(open.rank(), open.incarnation()));
      ABSL_ASSIGN_OR_RETURN(spec, FromProto(open.spec()));
      ABSL_RETURN_IF_ERROR(
          runtime().limits.Check(spec->layout, std::max<size_t>(1, job_->shards().size())));
      rank_ = open.rank();
    }
    ABSL_ASSIGN_OR_RETURN(
        host_, ExchangeHost::Find(runtime(), job_, open.exchange(),
                                  open.has_run() ? std::optional(open.run()) : std::nullopt,
                                  spec ? IfMissing::kAdd : IfMissing::kRefuse));
    host_->Open(Shared<RunStream>(), std::move(*request.mutable_open()), std::move(spec),
                ThenReadNext());
    return absl::OkStatus();
  }

  std::shared_ptr<Job> job_;
  std::shared_ptr<ExchangeHost> host_;
  std::optional<uint32_t> rank_;
  TrafficKind upload_kind_ = TrafficKind::kControl;
  absl::Mutex sizer_mutex_;
  ChunkSizer sizer_ ABSL_GUARDED_BY(sizer_mutex_);
};

// Hands pieces of promised weights to the exchange that each names.
class SupplyStream : public ServerStream<v1::SupplyRequest, v1::SupplyResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::SupplyRequest request) override {
    if (const absl::Status status = Forward(std::move(request)); !status.ok()) Refuse(status);
  }

  absl::Status Forward(v1::SupplyRequest request) {
    ABSL_ASSIGN_OR_RETURN(const auto job, runtime().jobs.Find(request.job(), request.generation()));
    job->metrics().CountWire(Direction::kUp, KindOf(request), request.ByteSizeLong());
    ABSL_ASSIGN_OR_RETURN(const auto host,
                          ExchangeHost::Find(runtime(), job, request.exchange(), request.run()));
    host->Supply(std::move(request), [job, self = Shared<SupplyStream>()](
                                         const absl::StatusOr<v1::SupplyResponse>& response) {
      if (!response.ok()) return self->Refuse(response.status());
      job->metrics().CountWire(Direction::kDown, TrafficKind::kControl, response->ByteSizeLong());
      self->Answer(*response);
    });
    return absl::OkStatus();
  }
};

}  // namespace

grpc::ServerBidiReactor<v1::RunRequest, v1::RunResponse>* ExchangeService::Run(
    grpc::CallbackServerContext* context) {
  return std::make_shared<RunStream>(runtime_)->Begin(*context);
}

grpc::ServerBidiReactor<v1::SupplyRequest, v1::SupplyResponse>* ExchangeService::Supply(
    grpc::CallbackServerContext* context) {
  return std::make_shared<SupplyStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
