// How a leader's commands and its shards' reports travel: an archive of the message and further
// parts.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/formats/archive.h"
#include "gradwire/stored/v1/commands.pb.h"

namespace gradwire::server {

inline constexpr ArchiveFormat kCommandFormat = {"GWD", 1, "message between shards"};

inline std::string Pack(const google::protobuf::Message& message,
                        std::span<const std::string_view> parts = {}) {
  const std::string head = message.SerializeAsString();
  std::vector<std::string_view> all = {head};
  all.insert(all.end(), parts.begin(), parts.end());
  return WriteArchive(kCommandFormat, all);
}

// Returns the further parts, which point into `bytes`.
inline absl::StatusOr<std::vector<std::string_view>> Unpack(std::string_view bytes,
                                                            google::protobuf::Message& message) {
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string_view> parts, ReadArchive(kCommandFormat, bytes));
  if (parts.empty() || !message.ParseFromString(parts[0]))
    return Damaged("a message between shards is unreadable");
  parts.erase(parts.begin());
  return parts;
}

}  // namespace gradwire::server
