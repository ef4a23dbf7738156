// The files of a state folder: their names, and how each database is made, checked and opened.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "common/formats/archive.h"
#include "server/storage/database.h"

namespace gradwire::server {

inline constexpr const char* kCatalogFile = "state.db";
inline constexpr const char* kIdentitiesFile = "identities";
inline constexpr const char* kAuditLogFile = "audit.log";
inline constexpr const char* kOperatorTokenFile = "operator.token";
inline constexpr const char* kHttpTokenFile = "http.token";
inline constexpr const char* kDeletedJobPrefix = "deleted-job-";
inline constexpr const char* kRevokedTokenPrefix = "revoked-token-";
// By LogKind.
inline constexpr std::array kLogSuffixes = {".exchanges.db", ".tables.db", ".versions.db"};

inline constexpr int64_t kStateFormat = 2;
inline constexpr ArchiveFormat kEntryFormat = {"GWS", 1, "stored entry"};
inline constexpr std::array kLogTables = {
    "CREATE TABLE pieces (generation INTEGER NOT NULL, exchange BLOB NOT NULL, "
    "round INTEGER NOT NULL, piece INTEGER NOT NULL, data BLOB NOT NULL, "
    "PRIMARY KEY (generation, exchange, round, piece))"};

enum class Durability : uint8_t {
  kPower,    // A write has reached the disk when it returns.
  kProcess,  // It has reached the operating system.
};

// SQLite's integers have a sign.
inline int64_t Signed(uint64_t value) { return static_cast<int64_t>(value); }

// Runs the statements that create a file's tables, and marks it as ours.
absl::Status CreateTables(Database& database, std::span<const char* const> tables);

// Replaces whatever is at `path`. The file gets its name only once it has its tables.
absl::Status CreateStateFile(const std::string& path, std::span<const char* const> tables);
void RemoveStateFile(const std::string& path);

// Refuses a file that is missing, empty, not ours or of a newer format. Neither opening nor closing
// changes it, until AllowWrites.
absl::StatusOr<std::unique_ptr<Database>> OpenStateFile(const std::string& path);
absl::Status CheckIntegrity(Database& database);
absl::Status AllowWrites(Database& database, Durability durability);
// Cuts the file down to the pages in use, and empties its write-ahead log.
absl::Status ReleaseFreePages(Database& database);

// Keeps other users out of the server's files, and out of the folder unless it has other uses.
absl::Status MakeStatePrivate(const std::string& folder);

}  // namespace gradwire::server
