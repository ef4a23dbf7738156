// Whole files. Errors name the path.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwire {

// Refuses a file of more than `max_bytes`. A missing one gives kNotFound.
absl::StatusOr<std::string> ReadFile(const std::string& path, uint64_t max_bytes);

enum class Readers : uint8_t {
  kAsUsual,  // Those of the file that is replaced, or else whom the umask allows.
  kOwner,
};

// Writes the parts in turn. Whatever fails or crashes, `path` holds either its old contents or all
// the new ones, and they are on the disk once this returns. A device or a pipe is simply written
// to.
absl::Status WriteFileAtomically(const std::string& path, std::span<const std::string_view> parts,
                                 Readers readers = Readers::kAsUsual);
absl::Status WriteFileAtomically(const std::string& path, std::string_view contents,
                                 Readers readers = Readers::kAsUsual);

// Adds all of `contents` or nothing to a file that only its owner can read, and makes that if need
// be. A device or a pipe is simply written to.
absl::Status AppendToPrivateFile(const std::string& path, std::string_view contents);

// Takes all rights to a file or a folder from everyone but its owner. A device or a pipe stays as
// it is, and a missing file is no error.
absl::Status MakePrivate(const std::string& path);

// Whether WriteFileAtomically can be expected to work, for checking before hours of training.
absl::Status CheckWritable(const std::string& path);

// Makes the creation or renaming of `path` durable.
absl::Status SyncParentFolder(const std::string& path);

}  // namespace gradwire
