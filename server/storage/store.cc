#include "server/storage/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <set>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/base/random.h"

namespace gradwire::server {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLogKinds = {LogKind::kExchange, LogKind::kTable, LogKind::kPublication};
// `files` tells a file that is missing from one that was never made, and one that a crash kept from
// being removed from one whose job is missing.
constexpr std::array kCatalogTables = {
    "CREATE TABLE jobs (generation INTEGER PRIMARY KEY, name BLOB NOT NULL UNIQUE, entry BLOB NOT "
    "NULL)",
    "CREATE TABLE files (generation INTEGER NOT NULL, kind INTEGER NOT NULL, "
    "removed INTEGER NOT NULL, PRIMARY KEY (generation, kind))"};

std::string GenerationName(uint64_t generation) {
  return absl::StrCat(absl::Hex(generation, absl::kZeroPad16));
}

bool HoldsLogs(const fs::path& folder) {
  std::error_code error;
  return std::ranges::any_of(
      fs::directory_iterator(folder, error), [](const fs::directory_entry& file) {
        const std::string name = file.path().filename();
        return name == "state.db-wal" || std::ranges::any_of(kLogSuffixes, [&](const char* suffix) {
                 return name.ends_with(suffix);
               });
      });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& folder,
                                                   Durability durability) {
  std::unique_ptr<Store> store(new Store);
  std::error_code error;
  store->durability_ = durability;
  // An absolute path, because SQLite gives some relative ones a special meaning.
  store->folder_ = fs::absolute(folder, error);
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error) return absl::InternalError(error.message());
  store->lock_fd_ = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (store->lock_fd_ < 0 || flock(store->lock_fd_, LOCK_EX | LOCK_NB) != 0) {
    return absl::InternalError(errno == EWOULDBLOCK ? "another server is using it"
                                                    : std::generic_category().message(errno));
  }
  absl::Status opened;
  {
    const absl::MutexLock lock(store->catalog_mutex_);
    opened = store->OpenCatalog();
  }
  ABSL_RETURN_IF_ERROR(AsDamagedState(opened));
  return store;
}

std::unique_ptr<Store> Store::OpenTemporary() {
  std::unique_ptr<Store> store(new Store);
  store->temporary_ = std::make_shared<TemporaryFile>();
  return store;
}

Store::~Store() {
  files_.clear();
  shared_tables_.reset();
  catalog_.reset();
  if (lock_fd_ >= 0) close(lock_fd_);
}

absl::Status Store::OpenCatalog() {
  const std::string path = folder_ / kCatalogFile;
  if (std::error_code error; !fs::exists(fs::symlink_status(path, error))) {
    if (HoldsLogs(folder_)) return Damaged("its database is missing, though its logs are there");
    ABSL_RETURN_IF_ERROR(CreateStateFile(path, kCatalogTables));
  }
  ABSL_ASSIGN_OR_RETURN(catalog_, OpenStateFile(path));
  ABSL_RETURN_IF_ERROR(CheckIntegrity(*catalog_));
  ABSL_RETURN_IF_ERROR(ReadDeletedJobs());
  ABSL_RETURN_IF_ERROR(ReadJobs());
  ABSL_ASSIGN_OR_RETURN(const int64_t format, catalog_->QueryInteger("PRAGMA user_version"));
  of_format_1_ = format == 1;
  return of_format_1_ ? FindFilesOfFormat1() : FindFiles();
}

absl::Status Store::ReadDeletedJobs() {
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> names, DeletedJobs().List());
  for (const std::string& name : names) {
    if (uint64_t generation = 0; absl::SimpleHexAtoi(name, &generation))
      deleted_.insert(generation);
  }
  return absl::OkStatus();
}

absl::Status Store::ReadJobs() {
  const auto read = [&](const Database::Row& row) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kEntryFormat, row.Bytes(1)));
    stored::v1::Job& job = recovered_jobs_.emplace_back();
    const bool valid = parts.size() == 1 && job.ParseFromString(parts[0]) &&
                       Signed(job.generation()) == row.Integer(0);
    return valid ? absl::OkStatus() : Damaged("a job's record is unreadable");
  };
  ABSL_RETURN_IF_ERROR(catalog_->Query("SELECT generation, entry FROM jobs", {}, read));
  for (const uint64_t generation : deleted_) {
    std::erase_if(recovered_jobs_,
                  [&](const stored::v1::Job& job) { return job.generation() == generation; });
  }
  for (const stored::v1::Job& job : recovered_jobs_) generations_[job.name()] = job.generation();
  return absl::OkStatus();
}

absl::Status Store::FindFiles() {
  std::set<FileKey> listed;
  std::vector<FileKey> removed;
  ABSL_RETURN_IF_ERROR(catalog_->Query("SELECT generation, kind, removed FROM files", {},
                                       [&](const Database::Row& row) {
                                         const auto kind = static_cast<size_t>(row.Integer(1));
                                         if (kind >= kLogKinds.size())
                                           return Damaged("it lists a file of an unknown kind");
                                         const FileKey key(row.Integer(0), kLogKinds.at(kind));
                                         if (row.Integer(2) != 0) {
                                           removed.push_back(key);
                                         } else {
                                           listed.insert(key);
                                         }
                                         return absl::OkStatus();
                                       }));
  for (const uint64_t generation : deleted_) {
    for (LogKind kind : kLogKinds) {
      if (listed.erase({generation, kind}) > 0) removed.emplace_back(generation, kind);
    }
  }
  leftovers_ = std::move(removed);
  for (const stored::v1::Job& job : recovered_jobs_) {
    for (LogKind kind : kLogKinds) {
      const FileKey key(job.generation(), kind);
      ABSL_RETURN_IF_ERROR(AddFile(key, /*exists=*/listed.erase(key) > 0)->Check());
    }
  }
  return listed.empty() ? absl::OkStatus()
                        : Damaged("it holds rounds of a job that it does not list");
}

absl::Status Store::FindFilesOfFormat1() {
  const std::string tables = folder_ / "replay" / "state.db";
  if (std::error_code error; fs::exists(tables, error) || fs::exists(tables + "-wal", error)) {
    ABSL_ASSIGN_OR_RETURN(shared_tables_, InContext("replay", OpenStateFile(tables)));
    ABSL_RETURN_IF_ERROR(InContext("replay", CheckIntegrity(*shared_tables_)));
  }
  for (const stored::v1::Job& job : recovered_jobs_) {
    AddFile({job.generation(), LogKind::kExchange}, false, catalog_.get());
    AddFile({job.generation(), LogKind::kTable}, false, shared_tables_.get());
    AddFile({job.generation(), LogKind::kPublication});
  }
  return absl::OkStatus();
}

// The folder is of format 1, and whole, until the last transaction commits.
absl::Status Store::MigrateFormat1() {
  std::vector<FileKey> moved;
  for (const stored::v1::Job& job : recovered_jobs_) {
    for (LogKind kind : kLogKinds) {
      ABSL_ASSIGN_OR_RETURN(const auto file, FindFile({job.generation(), kind}));
      ABSL_ASSIGN_OR_RETURN(const bool has_logs, file->MoveIn());
      if (has_logs) moved.emplace_back(job.generation(), kind);
    }
  }
  ABSL_RETURN_IF_ERROR(
      catalog_->Transact([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(catalog_mutex_) -> absl::Status {
        ABSL_RETURN_IF_ERROR(catalog_->Run("DROP TABLE pieces"));
        ABSL_RETURN_IF_ERROR(catalog_->Run(kCatalogTables[1]));
        for (const FileKey& key : moved) ABSL_RETURN_IF_ERROR(ListFile(key));
        return catalog_->Run(absl::StrCat("PRAGMA user_version = ", kStateFormat));
      }));
  of_format_1_ = false;
  shared_tables_.reset();
  return ReleaseFreePages(*catalog_);
}

absl::Status Store::Accept() {
  const absl::MutexLock lock(catalog_mutex_);
  if (!catalog_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(AllowWrites(*catalog_, durability_));
  if (of_format_1_)
    ABSL_RETURN_IF_ERROR(InContext("cannot bring it to format 2", MigrateFormat1()));
  RemoveStateFile(folder_ / "replay" / "state.db");
  std::error_code not_empty;
  fs::remove(folder_ / "replay", not_empty);
  if (const absl::Status closed = MakeStatePrivate(folder_); !closed.ok())
    LOG(WARNING) << "error: " << closed.message();
  for (const FileKey& key : leftovers_) RemoveStateFile(PathOf(key));
  // On a full disk these are tried again at the next start.
  SettleDeletedJobs().IgnoreError();
  if (!std::exchange(leftovers_, {}).empty())
    catalog_->Run("DELETE FROM files WHERE removed").IgnoreError();
  tokens().Settle();
  return absl::OkStatus();
}

std::string Store::PathOf(FileKey key) const {
  if (!durable()) return "";
  return folder_ /
         absl::StrCat(GenerationName(key.first), kLogSuffixes.at(static_cast<size_t>(key.second)));
}

absl::Status Store::ListFile(FileKey key) {
  return catalog_->Run(
      "INSERT OR REPLACE INTO files VALUES (?1, ?2, ?1 NOT IN (SELECT generation FROM jobs))",
      {Signed(key.first), static_cast<int64_t>(key.second)});
}

std::shared_ptr<LogFile> Store::AddFile(FileKey key, bool exists, Database* shared) {
  const auto list = [this, key] {
    const absl::MutexLock lock(catalog_mutex_);
    return ListFile(key);
  };
  const uint64_t generation = temporary_ ? temporary_->NewKey() : key.first;
  const absl::MutexLock lock(files_mutex_);
  return files_[key] = std::make_shared<LogFile>(LogFile::Options{
             PathOf(key), generation, durability_, exists, list, shared, temporary_});
}

absl::StatusOr<std::shared_ptr<LogFile>> Store::FindFile(FileKey key) {
  const absl::MutexLock lock(files_mutex_);
  const auto found = files_.find(key);
  if (found == files_.end()) return absl::InternalError("its job has been removed");
  return found->second;
}

absl::Status Store::DropFromCatalog(Database& catalog, uint64_t generation) {
  ABSL_RETURN_IF_ERROR(
      catalog.Run("UPDATE files SET removed = 1 WHERE generation = ?", {Signed(generation)}));
  return catalog.Run("DELETE FROM jobs WHERE generation = ?", {Signed(generation)});
}

absl::Status Store::SettleDeletedJobs() {
  Database& catalog = *catalog_;
  while (!deleted_.empty()) {
    const uint64_t generation = *deleted_.begin();
    ABSL_RETURN_IF_ERROR(catalog.Transact([&] { return DropFromCatalog(catalog, generation); }));
    ABSL_RETURN_IF_ERROR(DeletedJobs().Remove(GenerationName(generation)));
    deleted_.erase(generation);
  }
  return absl::OkStatus();
}

absl::Status Store::ReplaceJob(const std::string& name, const stored::v1::Job* successor) {
  std::vector<std::shared_ptr<LogFile>> unused;
  {
    const absl::MutexLock lock(catalog_mutex_);
    Database* const catalog = catalog_.get();
    const auto old = generations_.find(name);
    const uint64_t generation = old != generations_.end() ? old->second : 0;
    const auto change = [&]() -> absl::Status {
      ABSL_RETURN_IF_ERROR(DropFromCatalog(*catalog, generation));
      if (successor == nullptr) return absl::OkStatus();
      const std::string record = successor->SerializeAsString();
      return catalog->Run("INSERT INTO jobs VALUES (?, ?, ?)",
                          {Signed(successor->generation()), name,
                           WriteArchive(kEntryFormat, std::array<std::string_view, 1>{record})});
    };
    if (catalog != nullptr) {
      // The successor may have the name, or even the generation, of a job with a tombstone.
      absl::Status stored = SettleDeletedJobs();
      if (stored.ok()) stored = catalog->Transact(change);
      if (!stored.ok()) {
        if (successor != nullptr || !DeletedJobs().Add(GenerationName(generation)).ok())
          return stored;
        deleted_.insert(generation);
      }
    }
    generations_.erase(name);
    for (LogKind kind : kLogKinds) {
      if (successor != nullptr) AddFile({generations_[name] = successor->generation(), kind});
      const absl::MutexLock files_lock(files_mutex_);
      if (auto file = files_.extract({generation, kind}))
        unused.push_back(std::move(file.mapped()));
    }
  }
  for (const auto& file : unused) file->Remove();
  return absl::OkStatus();
}

absl::Status Store::WriteJob(const stored::v1::Job& job) { return ReplaceJob(job.name(), &job); }

absl::Status Store::UpdateJob(const stored::v1::Job& job) {
  const absl::MutexLock lock(catalog_mutex_);
  if (!catalog_) return absl::OkStatus();
  const std::string record = job.SerializeAsString();
  return catalog_->Run("UPDATE jobs SET entry = ? WHERE generation = ?",
                       {WriteArchive(kEntryFormat, std::array<std::string_view, 1>{record}),
                        Signed(job.generation())});
}

absl::Status Store::DeleteJob(const std::string& name) { return ReplaceJob(name, nullptr); }

absl::StatusOr<std::vector<std::string>> Store::LogNames(uint64_t generation, LogKind kind) {
  ABSL_ASSIGN_OR_RETURN(const auto file, FindFile({generation, kind}));
  return file->LogNames();
}

absl::StatusOr<std::unique_ptr<Log>> Store::OpenLog(uint64_t generation, LogKind kind,
                                                    const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const auto file, FindFile({generation, kind}));
  return file->OpenLog(name);
}

// The catalog comes first, and says which files belong to the copy.
absl::Status Store::CopyInto(const std::filesystem::path& copy) {
  std::vector<FileKey> files;
  {
    ABSL_ASSIGN_OR_RETURN(const auto catalog, Database::Open(copy / kCatalogFile));
    const absl::MutexLock lock(catalog_mutex_);
    ABSL_RETURN_IF_ERROR(Database::Backup(*catalog_, *catalog).Step(-1).status());
    // As in the folder itself, the log's index is to stay in memory.
    ABSL_RETURN_IF_ERROR(catalog->Run("PRAGMA locking_mode = EXCLUSIVE"));
    for (const uint64_t generation : deleted_)
      ABSL_RETURN_IF_ERROR(DropFromCatalog(*catalog, generation));
    ABSL_RETURN_IF_ERROR(catalog->Query(
        "SELECT generation, kind FROM files WHERE NOT removed", {}, [&](const Database::Row& row) {
          files.emplace_back(row.Integer(0), static_cast<LogKind>(row.Integer(1)));
          return absl::OkStatus();
        }));
  }
  for (const FileKey& key : files) {
    ABSL_ASSIGN_OR_RETURN(const auto file, FindFile(key));
    ABSL_RETURN_IF_ERROR(file->CopyTo(copy / std::filesystem::path(PathOf(key)).filename()));
  }
  ABSL_ASSIGN_OR_RETURN(const stored::v1::Identities identities, tokens().Read());
  return identities.tokens().empty() ? absl::OkStatus() : TokenFile(copy).Write(identities);
}

absl::Status Store::BackUp(const std::string& path) {
  if (!durable())
    return Refused("the server runs with --no-state; leave that out, or give --state-dir");
  std::filesystem::path target = std::filesystem::path(path).lexically_normal();
  if (!target.has_filename()) target = target.parent_path();
  if (!target.is_absolute()) return Invalid(Quote(path), " is not an absolute path");
  std::error_code error;
  if (std::filesystem::exists(std::filesystem::symlink_status(target, error)))
    return Refused(Quote(path), " exists already");
  const std::string draft = absl::StrCat(target.string(), ".", absl::Hex(RandomId()), ".tmp");
  if (std::filesystem::create_directory(draft, error))
    std::filesystem::permissions(draft, std::filesystem::perms::owner_all, error);
  absl::Status status = error ? absl::OkStatus() : CopyInto(draft);
  if (status.ok() && !error) status = SyncParentFolder(draft + "/state.db");
  if (status.ok() && !error) std::filesystem::rename(draft, target, error);
  if (error) status = Refused("cannot write ", Quote(path), ": ", error.message());
  std::filesystem::remove_all(draft, error);
  return status.ok() ? SyncParentFolder(target) : status;
}

}  // namespace gradwire::server
