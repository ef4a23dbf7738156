#include "server/access/audit_log.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/errors.h"
#include "common/base/file.h"

namespace gradwire::server {

AuditLog::AuditLog(std::string path) : path_(std::move(path)) {
  if (const absl::Status closed = MakePrivate(path_); !closed.ok())
    LOG(WARNING) << "error: " << closed.message();
}

void AuditLog::Write(const AuditEvent& event) {
  constexpr int kMostRefusalsInSecond = 100;
  constexpr size_t kLongestText = 1024;
  const absl::MutexLock lock(mutex_);
  const absl::Time now = absl::Now();
  if (std::exchange(second_, absl::ToUnixSeconds(now)) != absl::ToUnixSeconds(now))
    refusals_in_second_ = 0;
  refusals_in_second_ += event.event == kRefusal ? 1 : 0;
  if (event.event == kRefusal && refusals_in_second_ > kMostRefusalsInSecond) {
    ++left_out_;
    return;
  }
  nlohmann::ordered_json record = {
      {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", now, absl::UTCTimeZone())},
      {"event", event.event},
      {"site", event.site},
      {"role", event.role},
      {"address", event.address},
      {"job", event.job.substr(0, kLongestText)},
      {"detail", event.detail.substr(0, kLongestText)}};
  if (left_out_ > 0) record["refusals_left_out"] = std::exchange(left_out_, 0);
  const std::string line = record.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  if (!path_.empty()) {
    if (AppendToPrivateFile(path_, line + "\n").ok()) return;
    LOG_EVERY_N_SEC(WARNING, 60) << "error: cannot write the audit log " << Quote(path_);
  }
  LOG(INFO) << "audit: " << line;
}

}  // namespace gradwire::server
