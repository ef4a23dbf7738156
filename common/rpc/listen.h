// Checks on whether a server can listen at an address.
#pragma once

#include "absl/status/statusor.h"
#include "common/rpc/credentials.h"

namespace gradwire {

// Whether every address that the host resolves to is a loopback address.
absl::StatusOr<bool> IsLoopback(const Address& address);

// This machine's address on the route to `address`. It sends nothing.
absl::StatusOr<std::string> OwnHostTowards(const Address& address);

// Binds and releases the address. gRPC and the HTTP library fail without saying why.
absl::Status CheckCanListen(const Address& address);

// Logs and returns kUnavailable when few files are left to open. Refusing calls with that leaves
// enough to accept a connection and say why.
absl::Status CheckFileLimit();

}  // namespace gradwire
