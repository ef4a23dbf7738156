// A thin layer over SQLite's C interface. Not thread-safe.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_backup;
struct sqlite3_stmt;

namespace gradwire::server {

// Errors have the code kInternal, and say in plain words when the disk is full or the file damaged.
class Database {
 public:
  // Byte strings are bound as blobs.
  using Value = std::variant<int64_t, std::string_view>;

  // Valid during the callback that receives it.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const;
    std::string_view Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  // Copies one database over another, both of which outlive it. It counts as a use of both.
  class Backup {
   public:
    Backup(Database& source, Database& copy);
    Backup(const Backup&) = delete;
    Backup& operator=(const Backup&) = delete;
    ~Backup();

    // Says whether the copy is complete. A negative number copies all pages.
    absl::StatusOr<bool> Step(int pages);

   private:
    sqlite3_backup* handle_;
  };

  // Creates the file if need be, for its owner alone. An empty path gives a temporary file that
  // SQLite deletes.
  static absl::StatusOr<std::unique_ptr<Database>> Open(const std::string& path);
  Database(const Database&) = delete;
  Database& operator=(const Database&) = delete;
  ~Database();

  // Whether closing leaves the write-ahead log as it is, and does not fold it into the file.
  void KeepLogOnClose(bool keep);

  // Runs one statement, which stays prepared for the next time.
  absl::Status Run(std::string_view sql, std::initializer_list<Value> values = {});
  absl::Status Query(std::string_view sql, std::initializer_list<Value> values,
                     absl::FunctionRef<absl::Status(const Row&)> on_row);
  absl::StatusOr<int64_t> QueryInteger(std::string_view sql);

  // Commits all that `body` does, or none of it.
  absl::Status Transact(absl::FunctionRef<absl::Status()> body);

 private:
  Database() = default;
  absl::Status LastError() const;

  sqlite3* handle_ = nullptr;
  std::map<std::string, sqlite3_stmt*, std::less<>> statements_;
};

}  // namespace gradwire::server
