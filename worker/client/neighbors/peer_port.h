// Where a worker accepts its neighbours' connections, under the server's rules for TLS and tokens.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/mailbox.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Serves until it is destroyed.
class PeerPort {
 public:
  // Null if this worker is to receive through the server. The arguments outlive the port.
  static absl::StatusOr<std::unique_ptr<PeerPort>> Open(Session& session, Mailbox& mailbox);
  virtual ~PeerPort() = default;

  // As the neighbours are to dial it.
  virtual const std::string& address() const = 0;
};

}  // namespace gradwire::client
