// Tells a model that goes on from a publication's versions from one that begins again.
//
// A restarted learner brings the weights of a checkpoint, which need not have been published, or
// else untrained ones, which need not be those that it first had. So checksums settle only some
// cases, and a sample of the weights the others.
#pragma once

#include <cstdint>
#include <ranges>
#include <string_view>
#include <vector>

#include "common/publication/version_layout.h"
#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::server {

// One version's bytes, with their checksum.
struct WholeVersion {
  std::string_view bytes;
  uint32_t checksum;
};

// Not thread-safe.
class Lineage {
 public:
  // `layout` outlives it.
  explicit Lineage(const publication::VersionLayout& layout) : layout_(layout) {}

  const stored::v1::Lineage& record() const { return record_; }
  void Restore(const stored::v1::Lineage& record) { record_ = record; }

  // Forgets all earlier versions.
  void Begin(const WholeVersion& first);
  // For a record that began without the first version's bytes.
  void NoteFirstChecksum(uint32_t checksum);
  void Extend(uint32_t checksum);

  // The checksums of the latest versions, from the newest back.
  auto recent() const { return std::views::reverse(record_.checksums()); }
  // Whether nothing has been learnt since the first version.
  bool IsFirst(uint32_t checksum) const {
    return record_.has_first_checksum() && checksum == record_.first_checksum();
  }
  // Whether `offered` has some of what was learnt between the first version and `newest`. If the
  // first is not known, it gets the benefit of the doubt.
  bool Continues(const WholeVersion& offered, const WholeVersion& newest) const;

 private:
  std::vector<float> Sample(std::string_view version) const;

  const publication::VersionLayout& layout_;
  stored::v1::Lineage record_;
};

}  // namespace gradwire::server
