// A whole gradwire server: its state, its gRPC services and its HTTP port.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/config/options.h"

namespace gradwire::server {

// Serves until it is destroyed, which ends every call with kUnavailable.
class Server {
 public:
  // Recovers the state before it listens. Options that contradict each other give kInvalidArgument.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  virtual ~Server() = default;

  // Reads the files of tokens and certificates again. For one thread at a time.
  virtual void ReloadSecrets() = 0;

  // With the real port where 0 was asked for.
  virtual std::string grpc_address() const = 0;
  virtual std::string http_address() const = 0;
  // For the operator, a line each: where the state is, and where the tokens are.
  virtual std::vector<std::string> notes() const = 0;
};

}  // namespace gradwire::server
