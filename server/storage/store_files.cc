// The parts of a store that work on whole files: the sites' tokens, and backups.
#include <array>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "server/storage/store.h"

namespace gradwire::server {
namespace {

constexpr ArchiveFormat kIdentitiesFormat = {"GWI", 1, "list of tokens"};
constexpr uint64_t kMaxIdentitiesBytes = 64 << 20;

std::string TombstoneId(const stored::v1::HashedToken& token) {
  return absl::BytesToHexString(token.sha256());
}

absl::Status WriteIdentitiesIn(const std::filesystem::path& folder,
                               const stored::v1::Identities& identities) {
  const std::string record = identities.SerializeAsString();
  return WriteFileAtomically(
      folder / kIdentitiesFile,
      WriteArchive(kIdentitiesFormat, std::array<std::string_view, 1>{record}), Readers::kOwner);
}

}  // namespace

absl::StatusOr<stored::v1::Identities> Store::ReadIdentities() const {
  stored::v1::Identities identities;
  if (!durable()) return identities;
  const absl::StatusOr<std::string> bytes =
      ReadFile(folder_ / kIdentitiesFile, kMaxIdentitiesBytes);
  if (absl::IsNotFound(bytes.status())) return identities;
  ABSL_RETURN_IF_ERROR(bytes.status());
  const auto parts = ReadArchive(kIdentitiesFormat, *bytes);
  ABSL_RETURN_IF_ERROR(AsDamagedState(parts.status()));
  stored::v1::Identities listed;
  if (parts->size() != 1 || !listed.ParseFromString((*parts)[0]))
    return AsDamagedState(Damaged("its list of tokens is unreadable"));
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> revoked, RevokedTokens().List());
  for (const stored::v1::HashedToken& token : listed.tokens()) {
    if (!revoked.contains(TombstoneId(token))) *identities.add_tokens() = token;
  }
  return identities;
}

absl::Status Store::WriteIdentities(const stored::v1::Identities& identities) {
  if (!durable()) return absl::OkStatus();
  if (absl::Status written = WriteIdentitiesIn(folder_, identities); !written.ok())
    return RevokeAllBut(identities).ok() ? absl::OkStatus() : written;
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> settled, RevokedTokens().List());
  for (const std::string& id : settled) ABSL_RETURN_IF_ERROR(RevokedTokens().Remove(id));
  return absl::OkStatus();
}

absl::Status Store::RevokeAllBut(const stored::v1::Identities& staying) const {
  ABSL_ASSIGN_OR_RETURN(const stored::v1::Identities present, ReadIdentities());
  std::set<std::string> leaving;
  for (const stored::v1::HashedToken& token : present.tokens()) leaving.insert(TombstoneId(token));
  for (const stored::v1::HashedToken& token : staying.tokens()) {
    if (leaving.erase(TombstoneId(token)) == 0) return Refused("a tombstone cannot add a token");
  }
  for (const std::string& id : leaving) ABSL_RETURN_IF_ERROR(RevokedTokens().Add(id));
  return absl::OkStatus();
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
  ABSL_ASSIGN_OR_RETURN(const stored::v1::Identities identities, ReadIdentities());
  return identities.tokens().empty() ? absl::OkStatus() : WriteIdentitiesIn(copy, identities);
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
