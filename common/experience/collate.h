// From items to a batch.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/experience/split.h"

namespace gradwire::experience {

// Token and action fields are padded with zeros on the left and stacked, or else listed if packed.
// Patches and grids are joined. Numbers, and tensors of one shape, in info are stacked; all else is
// listed, with none for the items that lack it. Every array of the result has an owner.
//
// The caller may hand over the `memory` that the items borrow from. Patches that lie side by side
// in it are then not copied.
absl::StatusOr<Experience> Collate(std::span<const Experience> items, Packing packing,
                                   const std::shared_ptr<std::string>& memory = nullptr);

// A copy whose every array has an owner.
Experience Owned(const Experience& experience);

}  // namespace gradwire::experience
