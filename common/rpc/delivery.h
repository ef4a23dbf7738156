// The receiving end of NeighborService.Deliver, the same in a worker and in the server.
#pragma once

#include <functional>
#include <memory>

#include "common/rpc/mailbox.h"
#include "common/rpc/stream_host.h"
#include "grpcpp/support/server_callback.h"

namespace gradwire {

// Where a link's letters go.
class Recipient {
 public:
  virtual ~Recipient() = default;
  virtual Mailbox& mailbox() = 0;
  virtual void CountDelivered(size_t bytes) = 0;
  // Sets memory aside for a payload, for as long as the result lives.
  virtual absl::StatusOr<std::shared_ptr<void>> Reserve(uint64_t bytes) = 0;
};

using FindRecipient = std::function<absl::StatusOr<std::shared_ptr<Recipient>>(const v1::Link&)>;

// `host` must outlive the call.
grpc::ServerBidiReactor<v1::DeliverRequest, v1::DeliverResponse>* AcceptDelivery(
    StreamHost& host, FindRecipient find, grpc::CallbackServerContext& context);

}  // namespace gradwire
