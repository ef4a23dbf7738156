#include "proto/publication.h"

#include <algorithm>
#include <utility>

#include "common/compression/bit_counts.h"
#include "common/formats/archive.h"

namespace gradwire {

v1::PublishedModel ToProto(const publication::VersionLayout& layout) {
  v1::PublishedModel model;
  for (const ModelTensor& tensor : layout.tensors()) {
    v1::PublishedTensor& added = *model.add_tensors();
    added.set_name(tensor.name);
    added.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    added.set_type(static_cast<uint32_t>(tensor.type));
    added.set_keeps_type(tensor.keeps_type);
    added.mutable_state_names()->Assign(tensor.state_names.begin(), tensor.state_names.end());
  }
  return model;
}

absl::StatusOr<publication::VersionLayout> FromProto(const v1::PublishedModel& model) {
  std::vector<ModelTensor> tensors;
  for (const v1::PublishedTensor& tensor : model.tensors()) {
    tensors.push_back({tensor.name(),
                       {tensor.shape().begin(), tensor.shape().end()},
                       static_cast<experience::ElementType>(std::min(tensor.type(), 0xffU)),
                       Role::kParameter,
                       tensor.keeps_type(),
                       {tensor.state_names().begin(), tensor.state_names().end()}});
  }
  return publication::VersionLayout::Create(std::move(tensors));
}

uint32_t ModelDigest(const v1::PublishedModel& model) {
  v1::PublishedModel known = model;
  known.DiscardUnknownFields();
  return Crc32c(known.SerializeAsString());
}

BitCounts CountBits(const v1::Version& version, const publication::VersionLayout& layout,
                    size_t payload_bytes) {
  if (!version.has_base_checksum()) return {};
  const uint64_t changed = std::min(version.changed_words(), layout.elements());
  const uint64_t value_bits = 8 * layout.bytes() / layout.elements();
  return {8 * payload_bytes, 32 * layout.elements(), (32 + value_bits) * changed,
          ListingBits(changed, layout.elements(), value_bits)};
}

}  // namespace gradwire
