#include "common/rpc/delivery.h"

#include <utility>

#include "common/rpc/chunks.h"
#include "common/rpc/stream_reactor.h"

namespace gradwire {
namespace {

class DeliverStream : public StreamReactor<v1::DeliverRequest, v1::DeliverResponse> {
 public:
  DeliverStream(StreamHost& host, FindRecipient find)
      : StreamReactor(host), find_(std::move(find)) {}

 private:
  void OnRequest(v1::DeliverRequest request) override {
    const size_t bytes = request.ByteSizeLong();
    const absl::Status status = recipient_ ? Receive(std::move(request), bytes) : Open(request);
    if (!status.ok()) Refuse(status);
  }

  absl::Status Open(const v1::DeliverRequest& request) {
    if (!request.has_link()) return Invalid("a stream must start with a Link");
    ABSL_ASSIGN_OR_RETURN(recipient_, find_(request.link()));
    recipient_->CountDelivered(request.ByteSizeLong());
    pair_ = {request.link().sender(), request.link().receiver()};
    ReadNext();
    return absl::OkStatus();
  }

  absl::Status Receive(v1::DeliverRequest chunk, size_t bytes) {
    recipient_->CountDelivered(bytes);
    if (!assembler_.in_progress()) {
      if (!chunk.has_letter()) return Invalid("only letters follow a Link");
      ABSL_ASSIGN_OR_RETURN(const uint64_t most, MaxLetterBytes(chunk.letter()));
      ABSL_ASSIGN_OR_RETURN(const uint64_t length, assembler_.CheckLength(chunk, most));
      ABSL_ASSIGN_OR_RETURN(memory_, recipient_->Reserve(length + chunk.letter().ByteSizeLong()));
    }
    ABSL_ASSIGN_OR_RETURN(auto whole, assembler_.Add(std::move(chunk)));
    if (!whole) {
      ReadNext();
      return absl::OkStatus();
    }
    const auto held = std::make_shared<std::pair<SharedBytes, std::shared_ptr<void>>>(
        whole->payload, std::move(memory_));
    recipient_->mailbox().Put(pair_, {whole->head.letter(), {held, held->first.get()}},
                              [weak = std::weak_ptr(Shared<DeliverStream>())] {
                                if (const auto self = weak.lock()) self->Answer({});
                              });
    return absl::OkStatus();
  }

  FindRecipient find_;
  std::shared_ptr<Recipient> recipient_;
  Mailbox::Pair pair_;
  Assembler<v1::DeliverRequest> assembler_;
  std::shared_ptr<void> memory_;
};

}  // namespace

grpc::ServerBidiReactor<v1::DeliverRequest, v1::DeliverResponse>* AcceptDelivery(
    StreamHost& host, FindRecipient find, grpc::CallbackServerContext& context) {
  return std::make_shared<DeliverStream>(host, std::move(find))->Begin(context);
}

}  // namespace gradwire
