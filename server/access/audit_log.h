// Who joined, exported, changed or was refused: one line of JSON for each.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace gradwire::server {

struct AuditEvent {
  std::string_view event;
  std::string_view site;  // Empty for the server's admin, and for a stranger.
  std::string_view role;
  std::string_view address;
  std::string_view job;
  std::string_view detail;
};

inline constexpr std::string_view kRefusal = "refused";

// Thread-safe.
class AuditLog {
 public:
  // The file is its owner's alone, and is opened for each line, so it can be rotated by renaming.
  // Without a path, and when writing fails, lines go to the server's log.
  explicit AuditLog(std::string path);

  // Refusals are limited to 100 a second, so that a stranger cannot fill the disk quickly. The next
  // line counts those that were left out.
  void Write(const AuditEvent& event);

 private:
  const std::string path_;
  absl::Mutex mutex_;
  int64_t second_ ABSL_GUARDED_BY(mutex_) = 0;
  int refusals_in_second_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t left_out_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
