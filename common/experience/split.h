// From a batch to its items.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/experience/value.h"

namespace gradwire::experience {

enum class Packing : uint8_t {
  kPadded,  // Items lose their padding when split, and get it back when collated.
  kPacked,  // Items are kept as given, and collated as lists.
};

// Checks the whole batch; an error names the field. The items borrow the batch's arrays.
absl::StatusOr<std::vector<Experience>> Split(const Experience& batch, Packing packing);

}  // namespace gradwire::experience
