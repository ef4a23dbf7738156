// Connects gRPC's ShardService to the slices that this server holds.
#pragma once

#include "gradwire/v1/shards.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

class ShardService : public v1::ShardService::CallbackService {
 public:
  explicit ShardService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::UseShardRequest, v1::UseShardResponse>* UseShard(
      grpc::CallbackServerContext* context) override;

 private:
  Runtime& runtime_;
};

}  // namespace gradwire::server
