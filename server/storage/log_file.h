// One SQLite file of logs. Each job has its own, so that its writes hold up no other job's.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/storage/log.h"
#include "server/storage/state_file.h"
#include "server/storage/temporary_file.h"

namespace gradwire::server {

// The file is created by the first write, and is open only while one of its logs is. Thread-safe.
class LogFile : public std::enable_shared_from_this<LogFile> {
 public:
  struct Options {
    std::string path;
    uint64_t generation;
    Durability durability;
    bool exists = false;
    // Runs once the file has been created, before anything is written to it.
    std::function<absl::Status()> on_created = nullptr;
    // The file of format 1 that has these logs among other jobs', until MoveIn.
    Database* shared = nullptr;
    // If set, it holds the logs in place of a file at `path`, and `generation` is one of its keys.
    std::shared_ptr<TemporaryFile> temporary = nullptr;
  };

  explicit LogFile(Options options) : options_(std::move(options)) {}

  std::unique_ptr<Log> OpenLog(std::string name);
  absl::StatusOr<std::vector<std::string>> LogNames();
  absl::Status Check();
  // Requires a file that exists. Writes go on between its steps, and reach the copy too.
  absl::Status CopyTo(const std::string& path);
  // Copies the logs from the shared file, and says whether it had any.
  absl::StatusOr<bool> MoveIn();
  // Does not wait for a write in progress. Later calls fail.
  void Remove();

 private:
  class FileLog;
  enum class Access : uint8_t { kRead, kShrink, kWrite };

  // If there is no file, only kWrite makes one and calls `use`.
  absl::Status With(Access access, absl::FunctionRef<absl::Status(Database&)> use);
  absl::Status Prepare(Access access) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CloseIfUnused() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Discard() const;

  const Options options_;
  std::atomic<bool> removed_ = false;
  std::atomic<size_t> open_logs_ = 0;
  absl::Mutex mutex_;
  bool exists_ ABSL_GUARDED_BY(mutex_) = options_.exists;
  Database* shared_ ABSL_GUARDED_BY(mutex_) = options_.shared;
  std::shared_ptr<Database> database_ ABSL_GUARDED_BY(mutex_);
  bool writable_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire::server
