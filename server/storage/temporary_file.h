// Where a server without a state folder puts the logs of idle jobs. All jobs share the one file,
// because a file without a name lasts only for as long as it is open.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/storage/database.h"

namespace gradwire::server {

// The file is made by its first use. Thread-safe.
class TemporaryFile {
 public:
  // What one user stores its pieces under, in place of a generation.
  uint64_t NewKey() { return ++last_key_; }

  absl::Status With(absl::FunctionRef<absl::Status(Database&)> use);
  // Removes that user's pieces: now if the file is free, or else after its next use.
  void Discard(uint64_t key);

 private:
  void Sweep() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<uint64_t> last_key_ = 0;
  absl::Mutex mutex_ ABSL_ACQUIRED_BEFORE(discarded_mutex_);
  std::unique_ptr<Database> database_ ABSL_GUARDED_BY(mutex_);
  absl::Mutex discarded_mutex_;
  std::vector<uint64_t> discarded_ ABSL_GUARDED_BY(discarded_mutex_);
};

}  // namespace gradwire::server
