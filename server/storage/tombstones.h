// Records of removals that a full disk has kept out of the files that they belong in. Each is only
// a name in the state folder, and so needs no free block.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace gradwire::server {

// Those of one kind, named PREFIX + ID. It has no state but the folder's.
class Tombstones {
 public:
  Tombstones(std::filesystem::path folder, std::string prefix)
      : folder_(std::move(folder)), prefix_(std::move(prefix)) {}

  // It is on the disk once this returns.
  absl::Status Add(const std::string& id) const;
  absl::StatusOr<std::set<std::string>> List() const;
  // For when the removal has been stored in its proper place.
  absl::Status Remove(const std::string& id) const;

 private:
  const std::filesystem::path folder_;
  const std::string prefix_;
};

}  // namespace gradwire::server
