#include "server/access/own_token.h"

#include <openssl/rand.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "common/base/errors.h"
#include "common/base/file.h"

namespace gradwire::server {

absl::StatusOr<std::string> RandomToken() {
  std::array<unsigned char, 32> secret;
  if (RAND_bytes(secret.data(), secret.size()) != 1)
    return absl::InternalError("the system gives no random numbers");
  return absl::BytesToHexString(std::string(secret.begin(), secret.end()));
}

absl::StatusOr<std::unique_ptr<OwnToken>> OwnToken::In(const std::string& folder,
                                                       const std::string& name) {
  std::unique_ptr<OwnToken> own(new OwnToken);
  ABSL_ASSIGN_OR_RETURN(std::string line, RandomToken());
  line += '\n';
  if (!folder.empty()) {
    std::error_code ignored;
    own->path_ = std::filesystem::absolute(folder, ignored) / name;
    if (std::filesystem::exists(own->path_, ignored) ||
        WriteFileAtomically(own->path_, line, Readers::kOwner).ok())
      return own;
  }
  const int fd = own->memory_fd_ = memfd_create(name.c_str(), MFD_CLOEXEC);
  if (fd < 0 || fchmod(fd, 0600) != 0 || write(fd, line.data(), line.size()) != std::ssize(line)) {
    const std::string cause = std::generic_category().message(errno);
    return Refused("cannot make ", name, ": ", cause);
  }
  own->path_ = absl::StrCat("/proc/", getpid(), "/fd/", fd);
  return own;
}

OwnToken::~OwnToken() {
  if (memory_fd_ >= 0) close(memory_fd_);
}

}  // namespace gradwire::server
