#include "server/replay/replay_service.h"

#include <utility>

#include "server/replay/answer_chunks.h"
#include "server/replay/table_host.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

class UseStream : public ServerStream<v1::UseRequest, v1::UseResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::UseRequest request) override {
    if (const absl::Status status = Receive(std::move(request)); !status.ok()) Refuse(status);
  }

  void OnClosed() override {
    if (host_) host_->Withdraw(this);
  }

  absl::Status Open(const v1::UseRequest& request) {
    if (!request.has_open()) return Invalid("a stream must start with OpenTable");
    const v1::OpenTable& open = request.open();
    ABSL_ASSIGN_OR_RETURN(job_, runtime().jobs.Find(open.job(), open.generation()));
    ABSL_ASSIGN_OR_RETURN(host_, TableHost::Find(runtime(), job_, open.table()));
    open_ = open;
    return absl::OkStatus();
  }

  absl::Status ReservePayload(const v1::UseRequest& first) {
    const uint64_t most = runtime().limits.max_batch_bytes;
    const auto bytes = assembler_.CheckLength(first, first.change().has_append() ? most : 0);
    if (!bytes.ok() && first.change().has_append()) {
      return OverLimit("the batch is over the server's --max-batch-bytes of ", most);
    }
    ABSL_RETURN_IF_ERROR(bytes.status());
    ABSL_ASSIGN_OR_RETURN(payload_memory_, runtime().memory.Reserve(*bytes));
    return absl::OkStatus();
  }

  absl::Status Receive(v1::UseRequest chunk) {
    if (!host_) ABSL_RETURN_IF_ERROR(Open(chunk));
    job_->metrics().CountWire(Direction::kUp, TrafficKind::kReplay, chunk.ByteSizeLong());
    if (assembler_.in_progress())
      job_->membership().Hear(open_.rank(), open_.incarnation(), SteadyNow());
    if (!assembler_.in_progress()) ABSL_RETURN_IF_ERROR(ReservePayload(chunk));
    ABSL_ASSIGN_OR_RETURN(auto whole, assembler_.Add(std::move(chunk)));
    if (!whole) {
      ReadNext();
      return absl::OkStatus();
    }
    host_->Handle({this, *std::move(whole), std::move(payload_memory_),
                   [self = Shared<UseStream>()](absl::StatusOr<TableAnswer> answer) {
                     self->Send(std::move(answer));
                   }});
    return absl::OkStatus();
  }

  void Send(absl::StatusOr<TableAnswer> answer) {
    if (!answer.ok()) return Refuse(answer.status());
    Write([this, chunks = AnswerChunks(*std::move(answer))]() mutable {
      std::optional<v1::UseResponse> chunk = chunks.Next();
      if (chunk) {
        job_->metrics().CountWire(Direction::kDown, TrafficKind::kReplay, chunk->ByteSizeLong());
      }
      return chunk;
    });
    ReadNext();
  }

  v1::OpenTable open_;
  std::shared_ptr<Job> job_;
  std::shared_ptr<TableHost> host_;
  Assembler<v1::UseRequest> assembler_;
  MemoryBudget::Reservation payload_memory_;
};

}  // namespace

grpc::ServerBidiReactor<v1::UseRequest, v1::UseResponse>* ReplayService::Use(
    grpc::CallbackServerContext* context) {
  return std::make_shared<UseStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
