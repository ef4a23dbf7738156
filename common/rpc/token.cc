#include "common/rpc/token.h"

#include <grpcpp/server_context.h>
#include <openssl/crypto.h>

#include <array>

#include "absl/strings/strip.h"
#include "common/rpc/channel.h"

namespace gradwire {

std::optional<std::string_view> BearerToken(const grpc::ServerContextBase& context) {
  const auto& metadata = context.client_metadata();
  const auto header = metadata.find({kAuthorizationKey.data(), kAuthorizationKey.size()});
  if (header == metadata.end()) return std::nullopt;
  std::string_view token(header->second.data(), header->second.size());
  return absl::ConsumePrefix(&token, kBearerPrefix) ? token : "";
}

Sha256Digest HashToken(std::string_view token) { return Sha256(std::array{token}); }

bool SameDigest(const Sha256Digest& a, const Sha256Digest& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

absl::Status TokenRefused(bool given) {
  return absl::UnauthenticatedError(given ? "the token is not the server's, or has been revoked"
                                          : "the server needs a token; set GRADWIRE_TOKEN");
}

}  // namespace gradwire
