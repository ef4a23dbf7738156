// Starting a gRPC server under gradwire's rules, which hold for the server and for workers alike.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/rpc/address.h"
#include "common/rpc/stream_host.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"

namespace gradwire {

// Has the host authenticate every call, and replaces a port of 0 in `address` with the real one.
absl::StatusOr<std::unique_ptr<grpc::Server>> StartGrpcServer(
    Address& address, const std::shared_ptr<grpc::ServerCredentials>& credentials, StreamHost& host,
    absl::Duration keepalive, std::span<grpc::Service* const> services);

}  // namespace gradwire
