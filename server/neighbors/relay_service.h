// gRPC's NeighborService on the server: holds letters for workers that cannot accept connections.
#pragma once

#include "gradwire/v1/neighbors.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

class RelayService : public v1::NeighborService::CallbackService {
 public:
  explicit RelayService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::DeliverRequest, v1::DeliverResponse>* Deliver(
      grpc::CallbackServerContext* context) override;
  grpc::ServerBidiReactor<v1::CollectRequest, v1::CollectResponse>* Collect(
      grpc::CallbackServerContext* context) override;

 private:
  Runtime& runtime_;
};

}  // namespace gradwire::server
