#include "server/storage/token_file.h"

#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/formats/archive.h"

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

absl::StatusOr<stored::v1::Identities> TokenFile::Read() const {
  stored::v1::Identities identities;
  if (folder_.empty()) return identities;
  const absl::StatusOr<std::string> bytes =
      ReadFile(folder_ / kIdentitiesFile, kMaxIdentitiesBytes);
  if (absl::IsNotFound(bytes.status())) return identities;
  ABSL_RETURN_IF_ERROR(bytes.status());
  const auto parts = ReadArchive(kIdentitiesFormat, *bytes);
  ABSL_RETURN_IF_ERROR(AsDamagedState(parts.status()));
  stored::v1::Identities listed;
  if (parts->size() != 1 || !listed.ParseFromString((*parts)[0]))
    return AsDamagedState(Damaged("its list of tokens is unreadable"));
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> revoked, revoked_.List());
  for (const stored::v1::HashedToken& token : listed.tokens()) {
    if (!revoked.contains(TombstoneId(token))) *identities.add_tokens() = token;
  }
  return identities;
}

absl::Status TokenFile::Write(const stored::v1::Identities& identities) const {
  if (folder_.empty()) return absl::OkStatus();
  if (absl::Status written = WriteIdentitiesIn(folder_, identities); !written.ok())
    return RevokeAllBut(identities).ok() ? absl::OkStatus() : written;
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> settled, revoked_.List());
  for (const std::string& id : settled) ABSL_RETURN_IF_ERROR(revoked_.Remove(id));
  return absl::OkStatus();
}

absl::Status TokenFile::RevokeAllBut(const stored::v1::Identities& staying) const {
  ABSL_ASSIGN_OR_RETURN(const stored::v1::Identities present, Read());
  std::set<std::string> leaving;
  for (const stored::v1::HashedToken& token : present.tokens()) leaving.insert(TombstoneId(token));
  for (const stored::v1::HashedToken& token : staying.tokens()) {
    if (leaving.erase(TombstoneId(token)) == 0) return Refused("a tombstone cannot add a token");
  }
  for (const std::string& id : leaving) ABSL_RETURN_IF_ERROR(revoked_.Add(id));
  return absl::OkStatus();
}

void TokenFile::Settle() const {
  if (const auto revoked = revoked_.List(); !revoked.ok() || revoked->empty()) return;
  if (const auto staying = Read(); staying.ok()) Write(*staying).IgnoreError();
}

}  // namespace gradwire::server
