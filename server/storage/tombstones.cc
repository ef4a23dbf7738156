#include "server/storage/tombstones.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "common/base/file.h"
#include "server/storage/state_file.h"

namespace gradwire::server {

absl::Status Tombstones::Add(const std::string& id) const {
  const std::filesystem::path path = folder_ / (prefix_ + id);
  if (const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600); fd >= 0) {
    close(fd);
  } else if (link((folder_ / kCatalogFile).c_str(), path.c_str()) != 0) {
    // A second name for a file needs no inode either.
    return absl::InternalError(std::generic_category().message(errno));
  }
  return SyncParentFolder(path);
}

absl::StatusOr<std::set<std::string>> Tombstones::List() const {
  std::set<std::string> ids;
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator(folder_, error)) {
    const std::string name = file.path().filename();
    if (name.starts_with(prefix_)) ids.insert(name.substr(prefix_.size()));
  }
  if (error) return absl::InternalError(error.message());
  return ids;
}

absl::Status Tombstones::Remove(const std::string& id) const {
  const std::filesystem::path path = folder_ / (prefix_ + id);
  std::error_code error;
  std::filesystem::remove(path, error);
  return error ? absl::InternalError(error.message()) : SyncParentFolder(path);
}

}  // namespace gradwire::server
