// The exact difference between two versions of a model. docs/wire-format.md is the specification.
//
// A small step changes mostly the weights that are small, since their last place is fine, and moves
// those by many places. So each class of old exponents has its own gaps and its own statistics.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/publication/version_layout.h"

namespace gradwire::publication {

struct Changes {
  std::string payload;
  uint32_t checksum;  // Of the new version.
  uint64_t words;     // That differ.
};

// These two make `version`, which has the layout's bytes, hold `values`, which have passed
// CheckValues.
void CopyValues(const VersionLayout& layout, std::span<const experience::Array> values,
                char* version, int threads);
Changes EncodeChanges(const VersionLayout& layout, std::span<const experience::Array> values,
                      char* version, int threads);

// Says for each tensor whether it has changed. Damaged bytes, or a result that lacks `checksum`,
// leave `version` as it was; keeping that possible takes up to its size in memory.
absl::StatusOr<std::vector<bool>> ApplyChanges(const VersionLayout& layout,
                                               std::string_view payload, uint32_t checksum,
                                               char* version, int threads);

}  // namespace gradwire::publication
