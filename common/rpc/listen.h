// Checks on whether a server can take connections.
#pragma once

#include "absl/status/statusor.h"
#include "common/rpc/address.h"

namespace gradwire {

// Binds and releases the address. gRPC and the HTTP library fail without saying why.
absl::Status CheckCanListen(const Address& address);

// Logs and returns kUnavailable when few files are left to open. Refusing calls with that leaves
// enough to accept a connection and say why.
absl::Status CheckFileLimit();

}  // namespace gradwire
