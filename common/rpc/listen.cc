#include "common/rpc/listen.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire {
namespace {

// 0, or the errno of the failure.
int TryBind(const addrinfo& entry) {
  const int fd = socket(entry.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return errno;
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  const int error = bind(fd, entry.ai_addr, entry.ai_addrlen) == 0 ? 0 : errno;
  close(fd);
  return error;
}

}  // namespace

absl::Status CheckFileLimit() {
  constexpr rlim_t kSpareFiles = 8;
  // The system gives the lowest free number.
  const int fd = open("/", O_PATH | O_CLOEXEC);
  const bool exhausted = fd < 0 && (errno == EMFILE || errno == ENFILE);
  if (fd >= 0) close(fd);
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  if (!exhausted && (fd < 0 || static_cast<rlim_t>(fd) + kSpareFiles < files.rlim_cur))
    return absl::OkStatus();
  const std::string message =
      absl::StrCat("the server is at its limit of ", files.rlim_cur,
                   " open files; raise it with ulimit -n, or systemd's LimitNOFILE");
  LOG_EVERY_N_SEC(WARNING, 10) << "error: " << message;
  return absl::UnavailableError(message);
}

absl::Status CheckCanListen(const Address& address) {
  ABSL_ASSIGN_OR_RETURN(const AddressList list, Resolve(address));
  // A name such as localhost may include an address family that the machine lacks.
  int error = -1;
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    const int outcome = TryBind(*entry);
    if (error != 0 || outcome == EADDRINUSE) error = outcome;
    if (error == EADDRINUSE) break;
  }
  if (error == 0) return absl::OkStatus();
  return Refused("cannot listen on ", address.ToString(), ": ",
                 std::generic_category().message(error));
}

}  // namespace gradwire
