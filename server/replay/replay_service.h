// Connects gRPC's ReplayService to the tables.
#pragma once

#include "gradwire/v1/replay.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

class ReplayService : public v1::ReplayService::CallbackService {
 public:
  explicit ReplayService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::UseRequest, v1::UseResponse>* Use(
      grpc::CallbackServerContext* context) override;

 private:
  Runtime& runtime_;
};

}  // namespace gradwire::server
