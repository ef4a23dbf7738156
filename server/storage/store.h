// The server's state on disk: a catalog of jobs, and each job's logs in files of its own.
// docs/wire-format.md describes the folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/storage/log_file.h"
#include "server/storage/token_file.h"

namespace gradwire::server {

// A job has a file for each, so that writing its tables never holds up its rounds. The numbers are
// stored.
enum class LogKind : uint8_t { kExchange = 0, kTable = 1, kPublication = 2 };

// Thread-safe. Calls may block on the disk, but never on a log's write. Errors are kInternal.
class Store {
 public:
  // Locks `folder`, and creates it if there is none. Refuses a folder that is locked, damaged or of
  // a newer format. Until Accept, the store may only be read, and leaves the folder as it is.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& folder,
                                                     Durability durability);
  // A store that is gone with the process. A server without a state folder puts idle jobs there.
  static std::unique_ptr<Store> OpenTemporary();
  ~Store();

  // Call once all that it holds has been found sound. Brings an older folder to the present format,
  // and keeps other users out of it.
  absl::Status Accept();

  bool durable() const { return !folder_.empty(); }

  // Those that Open found.
  const std::vector<stored::v1::Job>& recovered_jobs() const { return recovered_jobs_; }
  // Replaces any job of the same name, with all that it stored.
  absl::Status WriteJob(const stored::v1::Job& job);
  // Replaces only the record of a job that the store has.
  absl::Status UpdateJob(const stored::v1::Job& job);
  // Works on a full disk too.
  absl::Status DeleteJob(const std::string& name);

  TokenFile tokens() const { return TokenFile(folder_); }
  // Makes a state folder at that absolute path, in which each job is as it was at one moment. The
  // path holds all of it or nothing.
  absl::Status BackUp(const std::string& path);

  // These need a job that the store has. Opening does not block.
  absl::StatusOr<std::vector<std::string>> LogNames(uint64_t generation, LogKind kind);
  absl::StatusOr<std::unique_ptr<Log>> OpenLog(uint64_t generation, LogKind kind,
                                               const std::string& name);

 private:
  using FileKey = std::pair<uint64_t, LogKind>;

  Store() = default;
  absl::Status OpenCatalog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  absl::Status ReadDeletedJobs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  absl::Status ReadJobs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  absl::Status FindFiles() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  absl::Status FindFilesOfFormat1() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  absl::Status MigrateFormat1() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  absl::Status ReplaceJob(const std::string& name, const stored::v1::Job* successor);
  static absl::Status DropFromCatalog(Database& catalog, uint64_t generation);
  absl::Status SettleDeletedJobs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  Tombstones DeletedJobs() const { return {folder_, kDeletedJobPrefix}; }
  absl::Status CopyInto(const std::filesystem::path& copy);
  absl::Status ListFile(FileKey key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_);
  std::string PathOf(FileKey key) const;
  std::shared_ptr<LogFile> AddFile(FileKey key, bool exists = false, Database* shared = nullptr);
  absl::StatusOr<std::shared_ptr<LogFile>> FindFile(FileKey key);

  std::filesystem::path folder_;
  std::shared_ptr<TemporaryFile> temporary_;  // In place of a folder.
  int lock_fd_ = -1;
  Durability durability_ = Durability::kProcess;
  std::vector<stored::v1::Job> recovered_jobs_;

  absl::Mutex catalog_mutex_ ABSL_ACQUIRED_BEFORE(files_mutex_);
  std::unique_ptr<Database> catalog_ ABSL_GUARDED_BY(catalog_mutex_);
  std::map<std::string, uint64_t> generations_ ABSL_GUARDED_BY(catalog_mutex_);
  // The generations that the catalog still lists, though they have a tombstone.
  std::set<uint64_t> deleted_ ABSL_GUARDED_BY(catalog_mutex_);
  // Set until Accept. Format 1 has all tables in one more file.
  bool of_format_1_ ABSL_GUARDED_BY(catalog_mutex_) = false;
  std::unique_ptr<Database> shared_tables_ ABSL_GUARDED_BY(catalog_mutex_);
  std::vector<FileKey> leftovers_ ABSL_GUARDED_BY(catalog_mutex_);  // Of jobs that were removed.

  absl::Mutex files_mutex_;
  std::map<FileKey, std::shared_ptr<LogFile>> files_ ABSL_GUARDED_BY(files_mutex_);
};

}  // namespace gradwire::server
