// The gRPC settings of both ends, in one place so that they agree.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "grpcpp/support/channel_arguments.h"
#include "grpcpp/support/status.h"

namespace grpc {
class ServerBuilder;
}

namespace gradwire {

// gRPC's default, so that any client can talk to the server. Payloads travel in smaller chunks.
inline constexpr int kMaxMessageBytes = 4 << 20;

inline constexpr std::string_view kAuthorizationKey = "authorization";
inline constexpr std::string_view kBearerPrefix = "Bearer ";

// Each end pings a silent connection every `keepalive`, or every second if that is less.
grpc::ChannelArguments ClientChannelArguments(absl::Duration keepalive);
void ConfigureServerChannels(absl::Duration keepalive, grpc::ServerBuilder& builder);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace gradwire
