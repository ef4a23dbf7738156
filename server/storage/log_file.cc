#include "server/storage/log_file.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"

namespace gradwire::server {
namespace {

constexpr const char* kInsertPiece = "INSERT INTO pieces VALUES (?, ?, ?, ?, ?)";
// SQLite limits a blob to a gigabyte, and holds one in memory twice.
constexpr size_t kPieceBytes = size_t{1} << 20;

}  // namespace

class LogFile::FileLog : public Log {
 public:
  FileLog(std::shared_ptr<LogFile> file, std::string name)
      : file_(std::move(file)),
        generation_(Signed(file_->options_.generation)),
        name_(std::move(name)) {
    ++file_->open_logs_;
  }

  ~FileLog() override {
    if (--file_->open_logs_ > 0) return;
    const absl::MutexLock lock(file_->mutex_);
    file_->CloseIfUnused();
  }

  bool durable() const override { return !file_->options_.temporary; }

  absl::Status Append(uint64_t number, Parts entry) override {
    return Write([&](Database& database) { return Insert(database, number, entry); });
  }

  absl::Status Replace(Parts checkpoint) override {
    return Write([&](Database& database) -> absl::Status {
      ABSL_RETURN_IF_ERROR(DeleteAll(database));
      return Insert(database, 0, checkpoint);
    });
  }

  absl::Status Compact(Parts checkpoint, std::span<const uint64_t> spent) override {
    return Write([&](Database& database) -> absl::Status {
      const auto remove = [&](uint64_t number) {
        return database.Run(
            "DELETE FROM pieces WHERE generation = ? AND exchange = ? AND round = ?",
            {generation_, name_, Signed(number)});
      };
      for (uint64_t number : spent) ABSL_RETURN_IF_ERROR(remove(number));
      ABSL_RETURN_IF_ERROR(remove(0));
      return Insert(database, 0, checkpoint);
    });
  }

  absl::Status Erase() override {
    return file_->With(Access::kShrink, [&](Database& database) { return DeleteAll(database); });
  }

  absl::Status ReleaseSpace() override { return file_->With(Access::kShrink, ReleaseFreePages); }

  // The file is free during each visit, which may need memory that another of its logs has to give
  // up.
  absl::Status Read(absl::FunctionRef<absl::Status(uint64_t, Parts)> visit) override {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Extent> extents, Extents());
    for (const Extent& extent : extents) {
      ABSL_RETURN_IF_ERROR(Visit(
          extent, [&](Parts parts) { return visit(static_cast<uint64_t>(extent.number), parts); }));
    }
    return absl::OkStatus();
  }

  absl::Status ReadEntry(uint64_t wanted, absl::FunctionRef<absl::Status(Parts)> visit) override {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Extent> extents, Extents());
    const auto extent = std::ranges::find(extents, Signed(wanted), &Extent::number);
    return extent != extents.end() ? Visit(*extent, visit) : absl::OkStatus();
  }

  absl::StatusOr<uint64_t> LargestEntryBytes() override {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Extent> extents, Extents());
    return extents.empty() ? 0 : std::ranges::max(extents, {}, &Extent::bytes).bytes;
  }

 private:
  struct Extent {
    int64_t number;
    uint64_t bytes;
  };

  absl::Status Visit(const Extent& extent, absl::FunctionRef<absl::Status(Parts)> visit) {
    std::string entry;
    entry.reserve(extent.bytes);
    ABSL_RETURN_IF_ERROR(file_->With(Access::kRead, [&](Database& database) {
      return database.Query(
          "SELECT data FROM pieces WHERE generation = ? AND exchange = ? AND round = ? ORDER BY "
          "piece",
          {generation_, name_, extent.number}, [&](const Database::Row& row) {
            entry.append(row.Bytes(0));
            return absl::OkStatus();
          });
    }));
    const auto parts = ReadArchive(kEntryFormat, entry);
    return AsDamagedState(parts.ok() ? visit(*parts) : parts.status());
  }

  absl::StatusOr<std::vector<Extent>> Extents() {
    std::vector<Extent> extents;
    ABSL_RETURN_IF_ERROR(file_->With(Access::kRead, [&](Database& database) {
      return database.Query(
          "SELECT round, sum(length(data)) FROM pieces WHERE generation = ? AND exchange = ? "
          "GROUP BY round ORDER BY round",
          {generation_, name_}, [&](const Database::Row& row) {
            extents.push_back({row.Integer(0), static_cast<uint64_t>(row.Integer(1))});
            return absl::OkStatus();
          });
    }));
    return extents;
  }

  absl::Status Write(absl::FunctionRef<absl::Status(Database&)> change) {
    return file_->With(Access::kWrite, [&](Database& database) {
      return database.Transact([&] { return change(database); });
    });
  }

  absl::Status DeleteAll(Database& database) const {
    return database.Run("DELETE FROM pieces WHERE generation = ? AND exchange = ?",
                        {generation_, name_});
  }

  absl::Status Insert(Database& database, uint64_t number, Parts parts) const {
    absl::Status status;
    std::string piece;
    int64_t pieces = 0;
    const auto flush = [&] {
      if (status.ok() && !piece.empty()) {
        status = database.Run(kInsertPiece, {generation_, name_, Signed(number), pieces++, piece});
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

  const std::shared_ptr<LogFile> file_;
  const int64_t generation_;
  const std::string name_;
};

std::unique_ptr<Log> LogFile::OpenLog(std::string name) {
  return std::make_unique<FileLog>(shared_from_this(), std::move(name));
}

absl::Status LogFile::Prepare(Access access) {
  if (options_.temporary) {
    exists_ = true;
    return absl::OkStatus();
  }
  if (!exists_) {
    ABSL_RETURN_IF_ERROR(CreateStateFile(options_.path, kLogTables));
    if (shared_ == nullptr) ABSL_RETURN_IF_ERROR(options_.on_created());
  }
  exists_ = true;
  if (!database_) {
    ABSL_ASSIGN_OR_RETURN(database_, OpenStateFile(options_.path));
  }
  if (access != Access::kRead && !writable_) {
    ABSL_RETURN_IF_ERROR(AllowWrites(*database_, options_.durability));
    writable_ = true;
  }
  return absl::OkStatus();
}

absl::Status LogFile::With(Access access, absl::FunctionRef<absl::Status(Database&)> use) {
  const absl::MutexLock lock(mutex_);
  if (shared_ != nullptr && access == Access::kRead) return use(*shared_);
  if (!exists_ && access != Access::kWrite) return absl::OkStatus();
  absl::Status status =
      removed_ ? absl::InternalError("its job has been removed") : Prepare(access);
  if (status.ok()) status = options_.temporary ? options_.temporary->With(use) : use(*database_);
  CloseIfUnused();
  return status;
}

void LogFile::CloseIfUnused() {
  if (!removed_ && open_logs_ > 0) return;
  database_.reset();
  writable_ = false;
  // A write may have made it again.
  if (removed_) Discard();
}

void LogFile::Discard() const {
  if (options_.temporary) return options_.temporary->Discard(options_.generation);
  RemoveStateFile(options_.path);
}

absl::StatusOr<std::vector<std::string>> LogFile::LogNames() {
  std::vector<std::string> names;
  ABSL_RETURN_IF_ERROR(With(Access::kRead, [&](Database& database) {
    return database.Query("SELECT DISTINCT exchange FROM pieces WHERE generation = ?",
                          {Signed(options_.generation)}, [&](const Database::Row& row) {
                            names.emplace_back(row.Bytes(0));
                            return absl::OkStatus();
                          });
  }));
  return names;
}

absl::Status LogFile::Check() { return With(Access::kRead, CheckIntegrity); }

absl::Status LogFile::CopyTo(const std::string& path) {
  const std::unique_ptr<Log> kept_open = OpenLog("");
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Database> copy, Database::Open(path));
  // It holds the file open, even if its job is removed meanwhile.
  std::shared_ptr<Database> source;
  std::unique_ptr<Database::Backup> backup;
  const absl::Cleanup finish = [&] {
    const absl::MutexLock lock(mutex_);
    backup.reset();
    source.reset();
  };
  for (bool done = false; !done; absl::SleepFor(absl::Milliseconds(1))) {
    const absl::MutexLock lock(mutex_);
    if (removed_) return Refused("a job was deleted or restarted meanwhile; try again");
    ABSL_RETURN_IF_ERROR(Prepare(Access::kRead));
    if (!backup) {
      source = database_;
      backup = std::make_unique<Database::Backup>(*source, *copy);
    }
    ABSL_ASSIGN_OR_RETURN(done, backup->Step(/*pages=*/1024));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> LogFile::MoveIn() {
  ABSL_ASSIGN_OR_RETURN(const auto names, LogNames());
  const auto copy_into = [&](Database& own) {
    return own.Transact([&] {
      return options_.shared->Query("SELECT * FROM pieces WHERE generation = ?",
                                    {Signed(options_.generation)}, [&](const Database::Row& row) {
                                      return own.Run(kInsertPiece,
                                                     {row.Integer(0), row.Bytes(1), row.Integer(2),
                                                      row.Integer(3), row.Bytes(4)});
                                    });
    });
  };
  if (!names.empty()) ABSL_RETURN_IF_ERROR(With(Access::kWrite, copy_into));
  const absl::MutexLock lock(mutex_);
  // Closing puts the copy on the disk, whatever the durability.
  database_.reset();
  writable_ = false;
  shared_ = nullptr;
  return !names.empty();
}

void LogFile::Remove() {
  removed_ = true;
  Discard();
}

}  // namespace gradwire::server
