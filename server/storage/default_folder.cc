#include "server/storage/default_folder.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "common/base/errors.h"
#include "common/base/random.h"

namespace gradwire::server {
namespace {

// By the XDG Base Directory Specification, which ignores a relative path.
absl::StatusOr<std::filesystem::path> StateHome() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::filesystem::path(value != nullptr ? value : "");
  };
  if (auto given = variable("XDG_STATE_HOME"); given.is_absolute()) return given;
  if (const auto home = variable("HOME"); home.is_absolute()) return home / ".local" / "state";
  return Refused(
      "there is no place for the state, as neither XDG_STATE_HOME nor HOME is an absolute path");
}

std::string NameForPort(int port) {
  if (port != 0) return absl::StrCat(port);
  return absl::StrCat(absl::FormatTime("0-%Y%m%dT%H%M%SZ-", absl::Now(), absl::UTCTimeZone()),
                      absl::Hex(RandomId(), absl::kZeroPad16));
}

}  // namespace

absl::StatusOr<std::string> MakeDefaultStateFolder(int port) {
  ABSL_ASSIGN_OR_RETURN(const std::filesystem::path home, StateHome());
  const std::filesystem::path folder = home / "gradwire" / NameForPort(port);
  std::filesystem::path made;
  for (const std::filesystem::path& part : folder) {
    made /= part;
    if (mkdir(made.c_str(), 0700) == 0 || errno == EEXIST) continue;
    const std::string cause = std::generic_category().message(errno);
    return Refused("cannot make the state folder ", Quote(folder.string()), ": ", cause);
  }
  return folder.string();
}

}  // namespace gradwire::server
