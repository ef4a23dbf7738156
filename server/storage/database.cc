#include "server/storage/database.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace gradwire::server {

int64_t Database::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string_view Database::Row::Bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const std::string& path) {
  // SQLite would let everyone read it. Its journals get the rights of the file.
  if (const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600); fd >= 0)
    close(fd);
  std::unique_ptr<Database> database(new Database);
  const int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
  if (sqlite3_open_v2(path.c_str(), &database->handle_, flags, nullptr) != SQLITE_OK) {
    return database->LastError();
  }
  return database;
}

Database::Backup::Backup(Database& source, Database& copy)
    : handle_(sqlite3_backup_init(copy.handle_, "main", source.handle_, "main")) {}

Database::Backup::~Backup() { sqlite3_backup_finish(handle_); }

absl::StatusOr<bool> Database::Backup::Step(int pages) {
  const int code = handle_ != nullptr ? sqlite3_backup_step(handle_, pages) : SQLITE_CANTOPEN;
  if (code == SQLITE_OK || code == SQLITE_DONE) return code == SQLITE_DONE;
  return absl::InternalError(sqlite3_errstr(code));
}

Database::~Database() {
  for (const auto& [sql, statement] : statements_) sqlite3_finalize(statement);
  sqlite3_close(handle_);
}

void Database::KeepLogOnClose(bool keep) {
  sqlite3_db_config(handle_, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keep ? 1 : 0, nullptr);
}

absl::Status Database::LastError() const {
  const int code = sqlite3_errcode(handle_);
  std::string message = sqlite3_errmsg(handle_);
  if (code == SQLITE_FULL) {
    message = "the disk is full";
  } else if (code == SQLITE_CANTOPEN && sqlite3_system_errno(handle_) == ENOENT) {
    // After failing to make a file, SQLite tries to read it, and reports only that second error.
    message = "no file can be made: the disk is full, or the folder cannot be written";
  } else if (code == SQLITE_BUSY) {
    // A network file system may pass on SQLite's locks, and not that of the folder.
    message = "another server is using it";
  } else if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR) {
    // Our statements are valid, so a plain error means that the schema is not the one we wrote.
    message = absl::StrCat("the state is damaged: ", message);
  } else if (const int error = sqlite3_system_errno(handle_); error != 0) {
    absl::StrAppend(&message, ": ", std::generic_category().message(error));
  }
  return absl::InternalError(message);
}

absl::Status Database::Query(std::string_view sql, std::initializer_list<Value> values,
                             absl::FunctionRef<absl::Status(const Row&)> on_row) {
  auto prepared = statements_.find(sql);
  if (prepared == statements_.end()) {
    sqlite3_stmt* fresh = nullptr;
    if (sqlite3_prepare_v2(handle_, sql.data(), static_cast<int>(sql.size()), &fresh, nullptr) !=
        SQLITE_OK) {
      return LastError();
    }
    prepared = statements_.emplace(sql, fresh).first;
  }
  sqlite3_stmt* statement = prepared->second;
  const absl::Cleanup reset = [statement] {
    sqlite3_reset(statement);
    sqlite3_clear_bindings(statement);
  };
  int index = 0;
  for (const Value& value : values) {
    const auto* bytes = std::get_if<std::string_view>(&value);
    const int code =
        bytes != nullptr
            ? sqlite3_bind_blob64(statement, ++index, bytes->data(), bytes->size(), SQLITE_STATIC)
            : sqlite3_bind_int64(statement, ++index, std::get<int64_t>(value));
    if (code != SQLITE_OK) return LastError();
  }
  for (int code = sqlite3_step(statement); code != SQLITE_DONE; code = sqlite3_step(statement)) {
    if (code != SQLITE_ROW) return LastError();
    ABSL_RETURN_IF_ERROR(on_row(Row(statement)));
  }
  return absl::OkStatus();
}

absl::Status Database::Run(std::string_view sql, std::initializer_list<Value> values) {
  return Query(sql, values, [](const Row& /*row*/) { return absl::OkStatus(); });
}

absl::StatusOr<int64_t> Database::QueryInteger(std::string_view sql) {
  int64_t value = 0;
  ABSL_RETURN_IF_ERROR(Query(sql, {}, [&](const Row& row) {
    value = row.Integer(0);
    return absl::OkStatus();
  }));
  return value;
}

absl::Status Database::Transact(absl::FunctionRef<absl::Status()> body) {
  ABSL_RETURN_IF_ERROR(Run("BEGIN IMMEDIATE"));
  absl::Status status = body();
  if (status.ok()) status = Run("COMMIT");
  // After some errors SQLite has rolled back already, and this fails harmlessly.
  if (!status.ok()) Run("ROLLBACK").IgnoreError();
  return status;
}

}  // namespace gradwire::server
