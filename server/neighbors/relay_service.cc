#include "server/neighbors/relay_service.h"

#include <utility>

#include "common/rpc/chunks.h"
#include "common/rpc/delivery.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

// Nothing here is stored: a sender keeps its letter until the receiver has confirmed it.
class Relay : public JobPart, public Recipient {
 public:
  Relay(Runtime& runtime, std::shared_ptr<Job> job) : runtime_(runtime), job_(std::move(job)) {}

  static absl::StatusOr<std::shared_ptr<Relay>> Find(Runtime& runtime, const v1::Link& link) {
    ABSL_ASSIGN_OR_RETURN(const auto job, runtime.jobs.Find(link.job(), link.generation()));
    if (std::max(link.sender(), link.receiver()) >= job->policy().world_size()) {
      return Invalid("a link's ranks must be below the world_size of ", job->policy().world_size());
    }
    return job->FindOrAdd<Relay>("relay", "",
                                 [&](size_t) { return std::make_shared<Relay>(runtime, job); });
  }

  void Count(Direction direction, size_t bytes) {
    job_->metrics().CountWire(direction, TrafficKind::kRelay, bytes);
  }

  Mailbox& mailbox() override { return mailbox_; }
  void CountDelivered(size_t bytes) override { Count(Direction::kUp, bytes); }
  absl::StatusOr<std::shared_ptr<void>> Reserve(uint64_t bytes) override {
    ABSL_RETURN_IF_ERROR(job_->closed());
    ABSL_ASSIGN_OR_RETURN(auto memory, runtime_.memory.Reserve(bytes));
    return std::shared_ptr<void>(std::move(memory));
  }

  void Tick(bool idle) override {
    if (idle && !was_idle_) mailbox_.Clear();
    was_idle_ = idle;
  }
  void Close(const absl::Status& /*status*/) override { mailbox_.Clear(); }

 private:
  Runtime& runtime_;
  const std::shared_ptr<Job> job_;
  Mailbox mailbox_;
  bool was_idle_ = false;
};

class CollectStream : public ServerStream<v1::CollectRequest, v1::CollectResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::CollectRequest request) override {
    if (!relay_) {
      auto relay = Relay::Find(runtime(), request.link());
      if (!relay.ok()) return Refuse(relay.status());
      relay_ = *std::move(relay);
      pair_ = {request.link().sender(), request.link().receiver()};
    }
    relay_->Count(Direction::kUp, request.ByteSizeLong());
    relay_->mailbox().Confirm(pair_, {request.epoch(), request.step()});
    relay_->mailbox().Await(pair_,
                            [weak = std::weak_ptr(Shared<CollectStream>())](const PeerMessage& p) {
                              if (const auto self = weak.lock()) self->Send(p);
                            });
  }

  void Send(const PeerMessage& message) {
    Whole<v1::CollectResponse> whole = {{}, message.payload};
    *whole.head.mutable_letter() = message.letter;
    Write([this, chunks = Splitter(std::move(whole))]() mutable {
      const auto chunk = chunks.done() ? std::nullopt : std::optional(chunks.Next());
      if (chunk) relay_->Count(Direction::kDown, chunk->ByteSizeLong());
      return chunk;
    });
    ReadNext();
  }

  std::shared_ptr<Relay> relay_;
  Mailbox::Pair pair_;
};

}  // namespace

grpc::ServerBidiReactor<v1::DeliverRequest, v1::DeliverResponse>* RelayService::Deliver(
    grpc::CallbackServerContext* context) {
  return AcceptDelivery(
      runtime_, [this](const v1::Link& link) { return Relay::Find(runtime_, link); }, *context);
}

grpc::ServerBidiReactor<v1::CollectRequest, v1::CollectResponse>* RelayService::Collect(
    grpc::CallbackServerContext* context) {
  return std::make_shared<CollectStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
