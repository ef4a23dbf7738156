// The server's own tokens and certificates, which it reads again while it runs.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/server_tls.h"
#include "server/options.h"

namespace gradwire::server {

// Not thread-safe.
class Secrets {
 public:
  static absl::StatusOr<Secrets> Read(const ServerOptions& options);

  // Says whether anything has changed. What cannot be read stays as it was, and is logged once.
  bool Reload();

  const ServerTls& tls() const { return tls_; }
  // Empty for none.
  const std::string& token() const { return token_.value; }
  const std::string& http_token() const { return http_token_.value; }

 private:
  struct TokenFile {
    std::string path;
    std::string value = "";

    absl::StatusOr<bool> Read();
  };

  ServerTls tls_;
  TokenFile token_;
  TokenFile http_token_;
  absl::Status trouble_;
};

}  // namespace gradwire::server
