#include "server/shards/shard_service.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/rpc/shard_calls.h"
#include "proto/policy.h"
#include "server/runtime/server_stream.h"
#include "server/shards/command_format.h"
#include "server/shards/job_mirror.h"
#include "server/shards/slice_host.h"

namespace gradwire::server {
namespace {

class ShardStream : public ServerStream<v1::UseShardRequest, v1::UseShardResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::UseShardRequest request) override {
    if (const absl::Status status = Receive(std::move(request)); !status.ok()) Refuse(status);
  }

  absl::Status Receive(v1::UseShardRequest chunk) {
    const bool first = chunk.head_case() != v1::UseShardRequest::HEAD_NOT_SET;
    if (first == continues_)
      return Invalid(first ? "a payload ended early" : "a message has no known head");
    if (first) {
      head_ = chunk;
      head_.clear_data();
    }
    if (head_.has_from_leader()) return ReceiveCommand(std::move(chunk));
    if (first) {
      ABSL_ASSIGN_OR_RETURN(job_,
                            runtime().jobs.Find(head_.slice().job(), head_.slice().generation()));
      ABSL_ASSIGN_OR_RETURN(host_, SliceHost::Find(job_, head_.slice()));
    }
    Count(Direction::kUp, chunk);
    const auto self = Shared<ShardStream>();
    if (head_.has_download()) {
      host_->Download(head_.download(), [self](absl::StatusOr<SharedBytes> slice) {
        self->Send(std::move(slice), self->head_.download().digest());
      });
      return absl::OkStatus();
    }
    if (head_.stage().rank() >= runtime().limits.max_workers)
      return Invalid("there is no such rank");
    host_->Stage(this, head_.stage(), std::move(chunk),
                 [self](const absl::StatusOr<std::optional<v1::Partial>>& done) {
                   if (!done.ok()) return self->Refuse(done.status());
                   self->continues_ = !done->has_value();
                   if (self->continues_) return self->ReadNext();
                   v1::UseShardResponse response;
                   *response.mutable_done() = **done;
                   self->Count(Direction::kDown, response);
                   self->Answer(std::move(response));
                 });
    return absl::OkStatus();
  }

  absl::Status ReceiveCommand(v1::UseShardRequest chunk) {
    if (!continues_) {
      ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, Assembler<v1::UseShardRequest>::CheckLength(
                                                      chunk, runtime().limits.max_memory_bytes));
      ABSL_ASSIGN_OR_RETURN(command_memory_, runtime().memory.Reserve(bytes));
    }
    ABSL_ASSIGN_OR_RETURN(const auto whole, command_.Add(std::move(chunk)));
    continues_ = !whole;
    if (continues_) {
      ReadNext();
      return absl::OkStatus();
    }
    stored::v1::Command command;
    ABSL_ASSIGN_OR_RETURN(auto parts, Unpack(whole->bytes(), command));
    const auto answer = [self = Shared<ShardStream>()](absl::StatusOr<std::string> report) {
      self->command_memory_.reset();
      if (!report.ok()) return self->Refuse(report.status());
      const uint32_t digest = Crc32c(*report);
      self->Send(Share(*std::move(report)), digest);
    };
    if (command.has_mirror()) {
      runtime().job_strand->Post([&runtime = runtime(), mirror = command.mirror(), answer] {
        const absl::Status adopted = AdoptMirror(runtime, mirror);
        answer(adopted.ok() ? absl::StatusOr<std::string>(Pack(stored::v1::Report())) : adopted);
      });
      return absl::OkStatus();
    }
    ABSL_RETURN_IF_ERROR(ValidateName("exchange", ParseRunName(head_.slice().exchange()).first));
    ABSL_ASSIGN_OR_RETURN(job_,
                          runtime().jobs.Find(head_.slice().job(), head_.slice().generation()));
    ABSL_ASSIGN_OR_RETURN(host_,
                          command.has_install()
                              ? SliceHost::Add(runtime(), job_, SliceHost::NameOf(head_.slice()))
                              : SliceHost::Find(job_, head_.slice()));
    host_->Obey(std::move(command), std::move(parts), whole->payload, answer);
    return absl::OkStatus();
  }

  void Send(absl::StatusOr<SharedBytes> payload, uint32_t digest) {
    constexpr size_t kSliceChunkBytes = 128 << 10;
    if (!payload.ok()) return Refuse(payload.status());
    Whole<v1::UseShardResponse> whole = {{}, *std::move(payload)};
    whole.head.mutable_done();
    whole.head.set_digest(digest);
    v1::Partial partial = head_.download().partial();
    ResumeFrom(partial, whole);
    Write([this, chunks = Splitter(std::move(whole))]() mutable {
      const auto chunk =
          chunks.done() ? std::nullopt : std::optional(chunks.Next(kSliceChunkBytes));
      if (chunk) Count(Direction::kDown, *chunk);
      return chunk;
    });
    ReadNext();
  }

  // The leader counts its own commands.
  template <typename Message>
  void Count(Direction direction, const Message& chunk) {
    if (head_.has_from_leader()) return;
    job_->metrics().CountWire(direction, KindOf(head_), chunk.ByteSizeLong() - FramingBytes(chunk));
    job_->metrics().CountWire(direction, TrafficKind::kControl, FramingBytes(chunk));
  }

  v1::UseShardRequest head_;
  bool continues_ = false;  // Whether the next message is a further chunk.
  std::shared_ptr<Job> job_;
  std::shared_ptr<SliceHost> host_;
  Assembler<v1::UseShardRequest> command_;
  MemoryBudget::Reservation command_memory_;
};

}  // namespace

grpc::ServerBidiReactor<v1::UseShardRequest, v1::UseShardResponse>* ShardService::UseShard(
    grpc::CallbackServerContext* context) {
  return std::make_shared<ShardStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
