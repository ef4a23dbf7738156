// gRPC's RoutingService: whole matrices, solved on threads of their own.
#pragma once

#include "gradwire/v1/routing.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

class RoutingService : public v1::RoutingService::CallbackService {
 public:
  explicit RoutingService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::SolveRequest, v1::SolveResponse>* Solve(
      grpc::CallbackServerContext* context) override;

 private:
  Runtime& runtime_;
};

}  // namespace gradwire::server
