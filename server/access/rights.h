// The right that each request needs, and the roles that have it. A request that is not listed here
// is refused to everyone.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/v1/jobs.pb.h"

namespace gradwire::server {

enum class Right : uint8_t {
  kFollow,   // Receive a job's weights as they change.
  kTrain,    // Hold a rank, and use the job's exchanges, tables, meetings and relay.
  kInspect,  // See a job's rounds and sites.
  kExport,
  kManage,  // Change a job, its rounds or its tokens.
  // These two are for the server's own token alone.
  kBackUp,
  kLead,  // Choose a job's shards, or command one.
};

std::string_view RightName(Right right);
// `identity` is that of a site, which has these rights for its own job only.
bool HasRight(const v1::Identity& identity, Right right);

struct Claim {
  Right right;
  // Empty if the request names none. A service that answers such a one about jobs leaves out those
  // that are not the caller's.
  std::optional<std::string> job = std::nullopt;
  // The rank in whose name it is made, and the generation of the job that it is meant for.
  std::optional<uint32_t> rank = std::nullopt;
  uint64_t generation = 0;
};

// `opening` is the claim of the call's first request, unless this is that one.
std::optional<Claim> ClaimOf(const google::protobuf::Message& request,
                             const std::optional<Claim>& opening);

}  // namespace gradwire::server
