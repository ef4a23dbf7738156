// Connects gRPC's MeetingService to a rendezvous for each job and topic.
#pragma once

#include "gradwire/v1/meetings.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

class MeetingService : public v1::MeetingService::CallbackService {
 public:
  explicit MeetingService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::MeetRequest, v1::MeetResponse>* Meet(
      grpc::CallbackServerContext* context) override;

 private:
  Runtime& runtime_;
};

}  // namespace gradwire::server
