#include "server/runtime/process_memory.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/file.h"

namespace gradwire::server {
namespace {

std::string TextOf(const std::filesystem::path& path) {
  return ReadFile(path, 1 << 20).value_or("");
}

// UINT64_MAX for "max", and for a file that is not there.
uint64_t NumberIn(std::string_view text) {
  uint64_t number = 0;
  return absl::SimpleAtoi(text, &number) ? number : UINT64_MAX;
}

// What threads' stacks, malloc and gRPC will map beyond what a budget counts.
uint64_t AddressesToCome(size_t threads) {
  constexpr size_t kOtherThreads = 24;
  pthread_attr_t attributes;
  size_t stack_bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &stack_bytes);
  pthread_attr_destroy(&attributes);
  return (3 * threads + kOtherThreads) * stack_bytes + (uint64_t{128} << 20);
}

}  // namespace

uint64_t CgroupMemoryLimit(const std::filesystem::path& root) {
  uint64_t limit = UINT64_MAX;
  const std::string groups = TextOf(root / "proc/self/cgroup");
  for (std::string_view line : absl::StrSplit(groups, '\n')) {
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string_view> controllers = absl::StrSplit(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::ranges::count(controllers, "memory") == 0) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / fields[1];
    // A container may see its own group as the mount's top, under a path that is the host's.
    for (auto group = std::filesystem::path(fields[2]).relative_path();;
         group = group.parent_path()) {
      for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
        limit = std::min(limit, NumberIn(TextOf(mount / group / file)));
      }
      if (group.empty()) break;
    }
  }
  return limit;
}

uint64_t UsableMemoryBytes(size_t threads) {
  constexpr uint64_t kLeastBytes = 16 << 20;
  const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  uint64_t usable =
      std::min(static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * page, CgroupMemoryLimit());
  const std::string sizes = TextOf("/proc/self/statm");
  const uint64_t mapped =
      std::min(NumberIn(sizes.substr(0, sizes.find(' '))), uint64_t{1} << 20) * page;
  for (const int resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit = {};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    mallopt(M_ARENA_MAX, 1);
    const uint64_t taken = mapped + AddressesToCome(threads);
    usable = std::min(usable, std::max<uint64_t>(limit.rlim_cur, taken + kLeastBytes) - taken);
  }
  return usable;
}

}  // namespace gradwire::server
