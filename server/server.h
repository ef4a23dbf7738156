// A whole gradwire server: its state, its gRPC services and its HTTP port.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/runtime/limits.h"

namespace gradwire::server {

// The flags of gradwire-server; docs/operations.md explains them.
struct ServerOptions {
  std::string listen = "127.0.0.1:7070";
  std::string http = "127.0.0.1:9470";
  std::string state_dir = "";
  std::string durability = "power";
  std::string tls_cert = "";
  std::string tls_key = "";
  std::string tls_client_ca = "";
  std::string token_file = "";
  std::string token = "";
  bool insecure = false;
  double lease_seconds = 10;
  double idle_seconds = 600;
  size_t threads = 2;
  Limits limits = {};
};

// Serves until it is destroyed, which ends every call with kUnavailable.
class Server {
 public:
  // Recovers the state before it listens. Options that contradict each other give kInvalidArgument.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  virtual ~Server() = default;

  // With the real port where 0 was asked for.
  virtual std::string grpc_address() const = 0;
  virtual std::string http_address() const = 0;
};

}  // namespace gradwire::server
