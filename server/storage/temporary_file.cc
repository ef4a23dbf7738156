#include "server/storage/temporary_file.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "server/storage/state_file.h"

namespace gradwire::server {

absl::Status TemporaryFile::With(absl::FunctionRef<absl::Status(Database&)> use) {
  const absl::MutexLock lock(mutex_);
  if (!database_) {
    ABSL_ASSIGN_OR_RETURN(auto database, Database::Open(""));
    ABSL_RETURN_IF_ERROR(CreateTables(*database, kLogTables));
    database_ = std::move(database);
  }
  absl::Status status = use(*database_);
  Sweep();
  return status;
}

void TemporaryFile::Discard(uint64_t key) {
  {
    const absl::MutexLock lock(discarded_mutex_);
    discarded_.push_back(key);
  }
  if (!mutex_.try_lock()) return;
  Sweep();
  mutex_.unlock();
}

void TemporaryFile::Sweep() {
  std::vector<uint64_t> keys;
  {
    const absl::MutexLock lock(discarded_mutex_);
    keys.swap(discarded_);
  }
  if (keys.empty() || !database_) return;
  std::erase_if(keys, [database = database_.get()](uint64_t key) {
    return database->Run("DELETE FROM pieces WHERE generation = ?", {Signed(key)}).ok();
  });
  ReleaseFreePages(*database_).IgnoreError();
  // What a full disk has kept from being removed is tried again.
  const absl::MutexLock lock(discarded_mutex_);
  discarded_.insert(discarded_.end(), keys.begin(), keys.end());
}

}  // namespace gradwire::server
