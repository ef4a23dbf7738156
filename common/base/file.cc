#include "common/base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"

namespace gradwire {
namespace {

absl::Status FileError(std::string_view verb, const std::string& path) {
  const int error = errno;
  return {error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("cannot ", verb, " ", Quote(path), ": ",
                       std::generic_category().message(error))};
}

std::string ParentFolder(const std::string& path) {
  const std::filesystem::path parent = std::filesystem::path(path).parent_path();
  return parent.empty() ? "." : parent.string();
}

// Renaming over a symbolic link would replace the link and not the file that it names.
std::string TargetOf(const std::string& path) {
  std::error_code missing;
  std::string resolved = std::filesystem::canonical(path, missing).string();
  return missing ? path : resolved;
}

bool IsStream(const std::string& path) {
  struct stat info = {};
  return stat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode);
}

bool WriteParts(int fd, std::span<const std::string_view> parts) {
  for (std::string_view rest : parts) {
    while (!rest.empty()) {
      const ssize_t written = write(fd, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest.remove_prefix(static_cast<size_t>(written));
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path, uint64_t max_bytes) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return FileError("read", path);
  const absl::Cleanup closer = [fd] { close(fd); };
  const auto too_long = [&] {
    return OverLimit(Quote(path), " is over the limit of ", max_bytes, " bytes");
  };
  std::string contents;
  struct stat info = {};
  if (fstat(fd, &info) == 0 && S_ISREG(info.st_mode)) {
    if (static_cast<uint64_t>(info.st_size) > max_bytes) return too_long();
    contents.reserve(static_cast<size_t>(info.st_size));
  }
  std::array<char, 1 << 16> block;
  while (const ssize_t count = read(fd, block.data(), block.size())) {
    if (count < 0 && errno != EINTR) return FileError("read", path);
    if (count > 0) contents.append(block.data(), static_cast<size_t>(count));
    if (contents.size() > max_bytes) return too_long();
  }
  return contents;
}

absl::Status WriteFileAtomically(const std::string& path, std::span<const std::string_view> parts,
                                 Readers readers) {
  const bool stream = IsStream(path);
  const std::string target = TargetOf(path);
  // Workers that share a folder may save to the same path at once, each as process 1 of its
  // container.
  const std::string draft =
      stream ? path : absl::StrCat(target, ".", absl::Hex(RandomId()), ".tmp");
  const int fd = open(draft.c_str(), O_WRONLY | O_CLOEXEC | (stream ? 0 : O_CREAT | O_EXCL),
                      readers == Readers::kOwner ? 0600 : 0666);
  if (fd < 0) return FileError("write", path);
  const absl::Cleanup closer = [fd] { close(fd); };
  if (stream) return WriteParts(fd, parts) ? absl::OkStatus() : FileError("write", path);
  if (struct stat old = {}; readers == Readers::kAsUsual && stat(target.c_str(), &old) == 0)
    fchmod(fd, old.st_mode & ACCESSPERMS);
  if (!WriteParts(fd, parts) || fsync(fd) != 0 || rename(draft.c_str(), target.c_str()) != 0) {
    const absl::Status status = FileError("write", path);
    unlink(draft.c_str());
    return status;
  }
  return SyncParentFolder(target);
}

absl::Status WriteFileAtomically(const std::string& path, std::string_view contents,
                                 Readers readers) {
  return WriteFileAtomically(path, std::span(&contents, 1), readers);
}

absl::Status AppendToPrivateFile(const std::string& path, std::string_view contents) {
  // A file whose rights cannot be changed is still the one that was asked for.
  MakePrivate(path).IgnoreError();
  const int fd = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (fd < 0) return FileError("write", path);
  const absl::Cleanup closer = [fd] { close(fd); };
  const off_t end = lseek(fd, 0, SEEK_END);
  if (WriteParts(fd, std::span(&contents, 1))) return absl::OkStatus();
  absl::Status status = FileError("write", path);
  if (end >= 0) std::ignore = ftruncate(fd, end);
  return status;
}

absl::Status MakePrivate(const std::string& path) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0 || !(S_ISREG(info.st_mode) || S_ISDIR(info.st_mode)) ||
      (info.st_mode & (S_IRWXG | S_IRWXO)) == 0 || chmod(path.c_str(), info.st_mode & S_IRWXU) == 0)
    return absl::OkStatus();
  return FileError("keep other users out of", path);
}

absl::Status CheckWritable(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    return Invalid("cannot write ", Quote(path), ": it is a folder");
  }
  if (IsStream(path) || access(ParentFolder(TargetOf(path)).c_str(), W_OK) == 0)
    return absl::OkStatus();
  return FileError("write", path);
}

absl::Status SyncParentFolder(const std::string& path) {
  const int fd = open(ParentFolder(path).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return FileError("write", path);
  const absl::Cleanup closer = [fd] { close(fd); };
  // Some network file systems cannot sync a folder.
  return fsync(fd) == 0 || errno == EINVAL ? absl::OkStatus() : FileError("write", path);
}

}  // namespace gradwire
