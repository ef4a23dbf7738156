// Joining a job, and heartbeats.
#pragma once

#include "gradwire/v1/jobs.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

grpc::ServerBidiReactor<v1::AttendRequest, v1::AttendResponse>* AcceptAttendance(
    Runtime& runtime, grpc::CallbackServerContext& context);

}  // namespace gradwire::server
