#include "common/formats/archive.h"

#include "common/base/bytes.h"
#include "common/base/errors.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire {

uint32_t Crc32c(std::string_view bytes) { return kernels::ExtendCrc32c(0, bytes); }

void StreamArchive(const ArchiveFormat& format, std::span<const std::string_view> parts,
                   absl::FunctionRef<void(std::string_view)> sink) {
  uint32_t crc = 0;
  const auto emit = [&](std::string_view bytes) {
    crc = kernels::ExtendCrc32c(crc, bytes);
    sink(bytes);
  };
  std::string field(format.magic);
  AppendFixed(format.version, field);
  emit(field);
  for (std::string_view part : parts) {
    field.clear();
    AppendVarint(part.size(), field);
    emit(field);
    emit(part);
  }
  field.clear();
  AppendFixed(crc, field);
  sink(field);
}

size_t ArchiveBytes(const ArchiveFormat& format, std::span<const std::string_view> parts) {
  size_t total = format.magic.size() + 1 + sizeof(uint32_t);
  for (std::string_view part : parts) total += VarintBytes(part.size()) + part.size();
  return total;
}

std::string WriteArchive(const ArchiveFormat& format, std::span<const std::string_view> parts) {
  std::string out;
  out.reserve(ArchiveBytes(format, parts));
  StreamArchive(format, parts, [&](std::string_view bytes) { out.append(bytes); });
  return out;
}

absl::StatusOr<std::vector<std::string_view>> ReadArchive(const ArchiveFormat& format,
                                                          std::string_view bytes) {
  constexpr size_t kMaxParts = size_t{1} << 22;
  const size_t header_bytes = format.magic.size() + 1;
  if (!bytes.starts_with(format.magic) || bytes.size() < header_bytes + sizeof(uint32_t)) {
    return Damaged("this is not a gradwire ", format.description);
  }
  const int version = static_cast<uint8_t>(bytes[format.magic.size()]);
  if (version != format.version) {
    return Refused("the ", format.description, " has format ", version,
                   " and this release reads format ", int{format.version},
                   "; it is damaged or comes from a newer release");
  }
  const std::string_view covered = bytes.substr(0, bytes.size() - sizeof(uint32_t));
  if (*ByteReader(bytes.substr(covered.size())).Fixed<uint32_t>() != Crc32c(covered)) {
    return Damaged("the ", format.description, " is damaged or truncated: its checksum is wrong");
  }
  std::vector<std::string_view> parts;
  for (ByteReader in(covered.substr(header_bytes)); !in.rest().empty();) {
    if (parts.size() == kMaxParts)
      return Damaged("the ", format.description, " has too many parts");
    ABSL_ASSIGN_OR_RETURN(const uint64_t length, in.Varint());
    ABSL_ASSIGN_OR_RETURN(parts.emplace_back(), in.Take(length));
  }
  return parts;
}

}  // namespace gradwire
