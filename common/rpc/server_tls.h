// The certificates of a gRPC server, which can be renewed while it runs.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/credentials.h"

namespace grpc {
class ServerCredentials;
namespace experimental {
class InMemoryCertificateProvider;
}
}  // namespace grpc

namespace gradwire {

// Not thread-safe.
class ServerTls {
 public:
  // Plain text without `certificate`. With `client_ca`, clients need a certificate that it signed.
  struct Paths {
    std::string certificate;
    std::string key;
    std::string client_ca;
  };

  static absl::StatusOr<ServerTls> Read(Paths paths);

  // Reads the files again, for later connections, and says whether they have changed. An error
  // changes nothing.
  absl::StatusOr<bool> Reload();

  const std::shared_ptr<grpc::ServerCredentials>& credentials() const { return credentials_; }
  const KeyPair& key_pair() const { return key_pair_; }

 private:
  Paths paths_;
  KeyPair key_pair_;
  std::string authorities_;
  std::shared_ptr<grpc::experimental::InMemoryCertificateProvider> provider_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
};

}  // namespace gradwire
