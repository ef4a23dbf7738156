// The bearer token that every call must carry.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "common/base/sha256.h"

namespace grpc {
class ServerContextBase;
namespace experimental {
class ServerInterceptorFactoryInterface;
}
}  // namespace grpc

namespace gradwire {

// Keeps only a digest of the token and compares digests in constant time, so that neither the
// token's bytes nor its length show in the time taken.
class TokenCheck {
 public:
  // An empty token lets every call through.
  explicit TokenCheck(std::string_view token);

  bool required() const { return expected_.has_value(); }
  absl::Status Check(const grpc::ServerContextBase& context) const;

  // Ends every call that fails Check, to gRPC's own services too, and reports it. A handler may
  // still run after that, so each of ours also calls Check before it acts.
  std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> MakeGuard(
      std::function<void(const absl::Status&)> report) const;

 private:
  std::optional<Sha256Digest> expected_;
};

}  // namespace gradwire
