// The bytes that an item travels and is stored as; docs/wire-format.md is the specification.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/experience/fields.h"
#include "gradwire/experience.h"

namespace gradwire::experience {

inline constexpr size_t kMaxValuesInItem = size_t{1} << 20;

// Each item after its length. Refuses an item with an unknown field or too many values.
absl::StatusOr<std::string> EncodeItems(std::span<const Experience> items);

// The items of such bytes, still encoded. Refuses more than `max_items`.
absl::StatusOr<std::vector<std::string_view>> SeparateItems(std::string_view bytes,
                                                            size_t max_items);

// Checks the format; Schema checks the contents. The arrays borrow from `bytes`.
absl::StatusOr<Experience> DecodeItem(std::string_view bytes);

// For each of kMedia, the elements of the patches of one or more items.
using Patches = std::array<std::string_view, kMedia.size()>;

// Where they are within a valid item. Those that it lacks are empty, at its end.
Patches PatchesIn(std::string_view item);
// DecodeItem for an item that they have been cut out of. It takes them from the front of `patches`.
absl::StatusOr<Experience> DecodeItem(std::string_view bytes, Patches& patches);

}  // namespace gradwire::experience
