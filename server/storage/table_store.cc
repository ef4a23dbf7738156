#include "server/storage/table_store.h"

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/file.h"

namespace gradwire::server {

absl::StatusOr<std::set<uint64_t>> TableStore::Recover(const std::set<uint64_t>& live) {
  const absl::MutexLock lock(mutex_);
  if (std::error_code error; !std::filesystem::exists(folder_, error)) return generations_;
  ABSL_ASSIGN_OR_RETURN(store_, InContext("replay", Store::Open(folder_, durability_)));
  ABSL_ASSIGN_OR_RETURN(const auto jobs, store_->ReadJobs());
  for (const stored::v1::Job& job : jobs) {
    if (live.contains(job.generation())) {
      generations_.insert(job.generation());
    } else {
      ABSL_RETURN_IF_ERROR(store_->DeleteJob(job.name()));
    }
  }
  return generations_;
}

absl::StatusOr<Store*> TableStore::For(uint64_t generation) {
  const absl::MutexLock lock(mutex_);
  if (folder_.empty() || generations_.contains(generation)) return store_.get();
  if (!store_) {
    ABSL_ASSIGN_OR_RETURN(store_, Store::Open(folder_, durability_));
    ABSL_RETURN_IF_ERROR(SyncParentFolder(folder_));
  }
  // Named by generation, so that a job and its restarted successor never replace each other here.
  stored::v1::Job job;
  job.set_name(absl::StrCat(generation));
  job.set_generation(generation);
  ABSL_RETURN_IF_ERROR(store_->WriteJob(job));
  generations_.insert(generation);
  return store_.get();
}

absl::Status TableStore::Forget(uint64_t generation) {
  const absl::MutexLock lock(mutex_);
  if (generations_.erase(generation) == 0) return absl::OkStatus();
  return store_->DeleteJob(absl::StrCat(generation));
}

}  // namespace gradwire::server
