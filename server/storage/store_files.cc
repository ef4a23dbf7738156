// The parts of a store that work on whole files: the sites' tokens, and backups.
#include <array>
#include <vector>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/base/random.h"
#include "server/storage/store.h"

namespace gradwire::server {
namespace {

constexpr ArchiveFormat kIdentitiesFormat = {"GWI", 1, "list of tokens"};
constexpr const char* kIdentitiesFile = "identities";
constexpr uint64_t kMaxIdentitiesBytes = 64 << 20;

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
  if (parts->size() == 1 && identities.ParseFromString((*parts)[0])) return identities;
  return AsDamagedState(Damaged("its list of tokens is unreadable"));
}

absl::Status Store::WriteIdentities(const stored::v1::Identities& identities) {
  if (!durable()) return absl::OkStatus();
  const std::string record = identities.SerializeAsString();
  return WriteFileAtomically(
      folder_ / kIdentitiesFile,
      WriteArchive(kIdentitiesFormat, std::array<std::string_view, 1>{record}));
}

// The catalog comes first, and says which files belong to the copy.
absl::Status Store::CopyInto(const std::filesystem::path& copy) {
  std::vector<FileKey> files;
  {
    ABSL_ASSIGN_OR_RETURN(const auto catalog, Database::Open(copy / "state.db"));
    const absl::MutexLock lock(catalog_mutex_);
    ABSL_RETURN_IF_ERROR(Database::Backup(*catalog_, *catalog).Step(-1).status());
    ABSL_RETURN_IF_ERROR(catalog_->Query(
        "SELECT generation, kind FROM files WHERE NOT removed", {}, [&](const Database::Row& row) {
          files.emplace_back(row.Integer(0), static_cast<LogKind>(row.Integer(1)));
          return absl::OkStatus();
        }));
  }
  for (const FileKey& key : files) {
    ABSL_ASSIGN_OR_RETURN(const auto file, FindFile(key));
    ABSL_RETURN_IF_ERROR(file->CopyTo(copy / std::filesystem::path(PathOf(key)).filename()));
  }
  const absl::StatusOr<std::string> identities =
      ReadFile(folder_ / kIdentitiesFile, kMaxIdentitiesBytes);
  if (absl::IsNotFound(identities.status())) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(identities.status());
  return WriteFileAtomically(copy / kIdentitiesFile, *identities);
}

absl::Status Store::BackUp(const std::string& path) {
  if (!durable()) return Refused("the server has no --state-dir");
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
