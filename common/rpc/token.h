// Bearer tokens, as a server sees them. It keeps only their digests and compares those in constant
// time, so that neither a token's bytes nor its length show in the time taken.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "common/base/sha256.h"

namespace grpc {
class ServerContextBase;
}

namespace gradwire {

// Valid for as long as the call.
std::optional<std::string_view> BearerToken(const grpc::ServerContextBase& context);

Sha256Digest HashToken(std::string_view token);
bool SameDigest(const Sha256Digest& a, const Sha256Digest& b);

absl::Status TokenRefused(bool given);

}  // namespace gradwire
