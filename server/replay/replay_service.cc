#include "server/replay/replay_service.h"

#include <utility>

#include "common/io/bytes.h"
#include "server/replay/table_host.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

// Cuts an answer into chunks straight from the table's items, which are never joined.
class AnswerChunks {
 public:
  explicit AnswerChunks(TableAnswer answer) : answer_(std::move(answer)) {
    for (const SharedBytes& item : answer_.items) {
      __builtin_prefetch(item->data());
      missing_bytes_ += VarintBytes(item->size()) + item->size();
    }
  }

  std::optional<v1::UseResponse> Next() {
    if (started_ && missing_bytes_ == 0) return std::nullopt;
    v1::UseResponse chunk = started_ ? v1::UseResponse() : std::move(answer_.head);
    std::string& data = *chunk.mutable_data();
    data.reserve(std::min<uint64_t>(missing_bytes_, kChunkBytes + 16));
    while (data.size() < std::min<uint64_t>(missing_bytes_, kChunkBytes)) {
      if (rest_.empty()) {
        rest_ = *answer_.items[next_item_++];
        AppendVarint(rest_.size(), data);
      }
      const size_t taken = std::min(rest_.size(), kChunkBytes - std::min(kChunkBytes, data.size()));
      data.append(rest_.substr(0, taken));
      rest_.remove_prefix(taken);
    }
    missing_bytes_ -= data.size();
    if (!std::exchange(started_, true)) chunk.set_more_bytes(missing_bytes_);
    return chunk;
  }

 private:
  TableAnswer answer_;
  uint64_t missing_bytes_ = 0;
  size_t next_item_ = 0;
  std::string_view rest_;
  bool started_ = false;
};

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
