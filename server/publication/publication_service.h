#pragma once

#include "gradwire/v1/publication.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

class PublicationService : public v1::PublicationService::CallbackService {
 public:
  explicit PublicationService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::PublishRequest, v1::PublishResponse>* Publish(
      grpc::CallbackServerContext* context) override;
  grpc::ServerBidiReactor<v1::FollowRequest, v1::FollowResponse>* Follow(
      grpc::CallbackServerContext* context) override;

 private:
  Runtime& runtime_;
};

}  // namespace gradwire::server
