#include "server/storage/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <optional>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/errors.h"
#include "common/base/file.h"

namespace gradwire::server {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kApplicationId = 0x47574952;  // "GWIR"
constexpr int64_t kStateFormat = 1;
constexpr ArchiveFormat kEntryFormat = {"GWS", 1, "stored entry"};
// SQLite limits a blob to a gigabyte, and holds one in memory twice.
constexpr size_t kPieceBytes = size_t{1} << 20;

int64_t Signed(uint64_t value) { return static_cast<int64_t>(value); }

absl::Status CreateTables(Database& database) {
  ABSL_RETURN_IF_ERROR(database.Run("PRAGMA auto_vacuum = INCREMENTAL"));
  return database.Transact([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(database.Run(absl::StrCat("PRAGMA application_id = ", kApplicationId)));
    ABSL_RETURN_IF_ERROR(database.Run(absl::StrCat("PRAGMA user_version = ", kStateFormat)));
    ABSL_RETURN_IF_ERROR(database.Run(
        "CREATE TABLE jobs (generation INTEGER PRIMARY KEY, name BLOB NOT NULL UNIQUE, "
        "entry BLOB NOT NULL)"));
    return database.Run(
        "CREATE TABLE pieces (generation INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE, "
        "exchange BLOB NOT NULL, round INTEGER NOT NULL, piece INTEGER NOT NULL, "
        "data BLOB NOT NULL, PRIMARY KEY (generation, exchange, round, piece))");
  });
}

// The file gets its name only once it has its tables, so an empty one is always damage.
absl::Status CreateDatabaseFile(const std::string& path) {
  std::error_code error;
  if (fs::exists(path + "-wal", error)) {
    return AsDamagedState(Damaged("its database is missing, though its log is there"));
  }
  const std::string draft = path + ".new";
  fs::remove(draft, error);
  fs::remove(draft + "-journal", error);
  {
    ABSL_ASSIGN_OR_RETURN(const auto database, Database::Open(draft));
    ABSL_RETURN_IF_ERROR(CreateTables(*database));
  }
  fs::rename(draft, path, error);
  return error ? absl::InternalError(error.message()) : SyncParentFolder(path);
}

absl::Status CheckDatabase(Database& database) {
  ABSL_ASSIGN_OR_RETURN(const int64_t id, database.QueryInteger("PRAGMA application_id"));
  if (id != kApplicationId) return AsDamagedState(Damaged("its database is not gradwire's"));
  ABSL_ASSIGN_OR_RETURN(const int64_t format, database.QueryInteger("PRAGMA user_version"));
  if (format != kStateFormat) {
    return absl::InternalError(absl::StrCat("the state has format ", format,
                                            " and this release reads format ", kStateFormat,
                                            "; use a newer release"));
  }
  ABSL_RETURN_IF_ERROR(
      database.Query("PRAGMA integrity_check(1)", {}, [](const Database::Row& row) {
        return row.Bytes(0) == "ok" ? absl::OkStatus() : AsDamagedState(Damaged(row.Bytes(0)));
      }));
  return database.Query("PRAGMA foreign_key_check", {}, [](const Database::Row& /*row*/) {
    return AsDamagedState(Damaged("it holds rounds of a job that it does not list"));
  });
}

}  // namespace

absl::Status AsDamagedState(const absl::Status& status) {
  if (status.ok() || absl::IsInternal(status) || absl::IsResourceExhausted(status)) return status;
  return absl::InternalError(absl::StrCat("the state is damaged: ", status.message()));
}

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& folder,
                                                   Durability durability) {
  std::unique_ptr<Store> store(new Store);
  ABSL_RETURN_IF_ERROR(store->OpenFile(folder, durability));
  return store;
}

absl::Status Store::OpenFile(const std::string& folder, Durability durability) {
  const absl::MutexLock lock(mutex_);
  durability_ = durability;
  std::error_code error;
  // An absolute path, because SQLite gives some relative ones a special meaning.
  const std::string path = (fs::absolute(folder, error) / "state.db").string();
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error) return absl::InternalError(error.message());
  lock_fd_ = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock_fd_ < 0 || flock(lock_fd_, LOCK_EX | LOCK_NB) != 0) {
    return absl::InternalError(errno == EWOULDBLOCK ? "another server is using it"
                                                    : std::generic_category().message(errno));
  }
  if (!fs::exists(fs::symlink_status(path, error))) {
    ABSL_RETURN_IF_ERROR(CreateDatabaseFile(path));
  } else if (fs::file_size(path, error) == 0 || error) {
    // SQLite would take it for a new database, and delete its log.
    return AsDamagedState(Damaged("its database is empty or unreadable"));
  }
  ABSL_ASSIGN_OR_RETURN(database_, Database::Open(path));
  // With one user, the log's index can live in memory and not in a mapped file, which a full disk
  // would turn into a crash.
  ABSL_RETURN_IF_ERROR(database_->Run("PRAGMA locking_mode = EXCLUSIVE"));
  ABSL_RETURN_IF_ERROR(CheckDatabase(*database_));
  for (const char* pragma : {"PRAGMA journal_mode = WAL", "PRAGMA journal_size_limit = 8388608",
                             "PRAGMA foreign_keys = ON", "PRAGMA secure_delete = OFF",
                             durability == Durability::kPower ? "PRAGMA synchronous = FULL"
                                                              : "PRAGMA synchronous = NORMAL"}) {
    ABSL_RETURN_IF_ERROR(database_->Run(pragma));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Store>> Store::OpenTemporary() {
  std::unique_ptr<Store> store(new Store);
  const absl::MutexLock lock(store->mutex_);
  ABSL_ASSIGN_OR_RETURN(store->database_, Database::Open(""));
  ABSL_RETURN_IF_ERROR(CreateTables(*store->database_));
  ABSL_RETURN_IF_ERROR(store->database_->Run("PRAGMA foreign_keys = ON"));
  return store;
}

Store::~Store() {
  database_.reset();
  if (lock_fd_ >= 0) close(lock_fd_);
}

absl::StatusOr<std::vector<stored::v1::Job>> Store::ReadJobs() {
  const absl::MutexLock lock(mutex_);
  std::vector<stored::v1::Job> jobs;
  const auto read = [&](const Database::Row& row) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kEntryFormat, row.Bytes(1)));
    stored::v1::Job& job = jobs.emplace_back();
    const bool valid = parts.size() == 1 && job.ParseFromString(parts[0]) &&
                       Signed(job.generation()) == row.Integer(0);
    return valid ? absl::OkStatus() : Damaged("a job's record is unreadable");
  };
  ABSL_RETURN_IF_ERROR(
      AsDamagedState(database_->Query("SELECT generation, entry FROM jobs", {}, read)));
  return jobs;
}

absl::Status Store::WriteJob(const stored::v1::Job& job) {
  const std::string record = job.SerializeAsString();
  const std::string entry = WriteArchive(kEntryFormat, std::array<std::string_view, 1>{record});
  const absl::MutexLock lock(mutex_);
  Database& database = *database_;
  return database.Transact([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(database.Run("DELETE FROM jobs WHERE name = ?", {job.name()}));
    return database.Run("INSERT INTO jobs VALUES (?, ?, ?)",
                        {Signed(job.generation()), job.name(), entry});
  });
}

absl::Status Store::DeleteJob(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(database_->Run("DELETE FROM jobs WHERE name = ?", {name}));
  // The job is gone whether or not its space can be handed back now.
  database_->Run("PRAGMA incremental_vacuum").IgnoreError();
  database_->Run("PRAGMA wal_checkpoint(TRUNCATE)").IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Store::ReadExchangeNames(uint64_t generation) {
  const absl::MutexLock lock(mutex_);
  std::vector<std::string> names;
  ABSL_RETURN_IF_ERROR(database_->Query("SELECT DISTINCT exchange FROM pieces WHERE generation = ?",
                                        {Signed(generation)}, [&](const Database::Row& row) {
                                          names.emplace_back(row.Bytes(0));
                                          return absl::OkStatus();
                                        }));
  return names;
}

absl::Status Store::Insert(const ExchangeKey& key, uint64_t round, Parts parts) {
  Database& database = *database_;
  absl::Status status;
  std::string piece;
  int64_t pieces = 0;
  const auto flush = [&] {
    if (status.ok() && !piece.empty()) {
      status = database.Run("INSERT INTO pieces VALUES (?, ?, ?, ?, ?)",
                            {Signed(key.generation), key.name, Signed(round), pieces++, piece});
    }
    piece.clear();
  };
  StreamArchive(kEntryFormat, parts, [&](std::string_view bytes) {
    while (!bytes.empty() && status.ok()) {
      const std::string_view taken = bytes.substr(0, kPieceBytes - piece.size());
      piece.append(taken);
      bytes.remove_prefix(taken.size());
      if (piece.size() == kPieceBytes) flush();
    }
  });
  flush();
  return status;
}

absl::Status Store::WriteCheckpoint(const ExchangeKey& key, Parts parts) {
  const absl::MutexLock lock(mutex_);
  return database_->Transact([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> absl::Status {
    ABSL_RETURN_IF_ERROR(database_->Run("DELETE FROM pieces WHERE generation = ? AND exchange = ?",
                                        {Signed(key.generation), key.name}));
    return Insert(key, 0, parts);
  });
}

absl::Status Store::AppendRound(const ExchangeKey& key, uint64_t round, Parts parts) {
  const absl::MutexLock lock(mutex_);
  return database_->Transact(
      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return Insert(key, round, parts); });
}

absl::Status Store::Compact(const ExchangeKey& key, Parts parts, std::span<const uint64_t> spent) {
  const absl::MutexLock lock(mutex_);
  Database& database = *database_;
  const auto remove = [&](uint64_t round) {
    return database.Run("DELETE FROM pieces WHERE generation = ? AND exchange = ? AND round = ?",
                        {Signed(key.generation), key.name, Signed(round)});
  };
  return database.Transact([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> absl::Status {
    for (uint64_t round : spent) ABSL_RETURN_IF_ERROR(remove(round));
    ABSL_RETURN_IF_ERROR(remove(0));
    return Insert(key, 0, parts);
  });
}

absl::Status Store::ReadEntries(const ExchangeKey& key,
                                absl::FunctionRef<absl::Status(uint64_t round, Parts)> visit) {
  const absl::MutexLock lock(mutex_);
  std::optional<int64_t> round;
  std::string entry;
  const auto flush = [&]() -> absl::Status {
    if (!round) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kEntryFormat, entry));
    return visit(static_cast<uint64_t>(*round), parts);
  };
  const auto read = [&](const Database::Row& row) -> absl::Status {
    if (round != row.Integer(0)) {
      ABSL_RETURN_IF_ERROR(flush());
      round = row.Integer(0);
      entry.clear();
    }
    entry.append(row.Bytes(1));
    return absl::OkStatus();
  };
  const absl::Status status = database_->Query(
      "SELECT round, data FROM pieces WHERE generation = ? AND exchange = ? ORDER BY round, piece",
      {Signed(key.generation), key.name}, read);
  return AsDamagedState(status.ok() ? flush() : status);
}

}  // namespace gradwire::server
