// The hashes of the sites' tokens in a state folder.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/storage/state_file.h"
#include "server/storage/tombstones.h"

namespace gradwire::server {

// It has no state but the folder's. Without a folder, it is empty and keeps nothing.
class TokenFile {
 public:
  explicit TokenFile(const std::filesystem::path& folder)
      : folder_(folder), revoked_(folder, kRevokedTokenPrefix) {}

  absl::StatusOr<stored::v1::Identities> Read() const;
  // Works on a full disk too, if it only leaves tokens out.
  absl::Status Write(const stored::v1::Identities& identities) const;
  // Tries to write what a full disk has kept out of the file.
  void Settle() const;

 private:
  absl::Status RevokeAllBut(const stored::v1::Identities& staying) const;

  const std::filesystem::path folder_;
  const Tombstones revoked_;
};

}  // namespace gradwire::server
