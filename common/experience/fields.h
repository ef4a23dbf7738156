// The fields that an item may have, and what makes an item valid.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/experience.h"

namespace gradwire::experience {

inline constexpr size_t kMaxBatchItems = size_t{1} << 17;

enum class FieldKind : uint8_t { kToken, kAction, kPatches, kGrids, kOpaque, kItem };

inline bool IsPadded(FieldKind kind) {
  return kind == FieldKind::kToken || kind == FieldKind::kAction;
}

struct FieldInfo {
  std::string_view name;
  FieldKind kind;
};

// A field's place here is stored, so new ones go at the end.
inline constexpr std::array<FieldInfo, 17> kFields = {{
    {"sequences", FieldKind::kToken},
    {"attention_mask", FieldKind::kToken},
    {"action_log_probs", FieldKind::kAction},
    {"returns", FieldKind::kAction},
    {"advantages", FieldKind::kAction},
    {"action_mask", FieldKind::kAction},
    {"base_action_log_probs", FieldKind::kAction},
    {"values", FieldKind::kAction},
    {"action_entropy", FieldKind::kAction},
    {"kl", FieldKind::kAction},
    {"pixel_values", FieldKind::kPatches},
    {"image_grid_thws", FieldKind::kGrids},
    {"pixel_values_videos", FieldKind::kPatches},
    {"video_grid_thws", FieldKind::kGrids},
    {"raw_images", FieldKind::kOpaque},
    {"labels", FieldKind::kOpaque},
    {"references", FieldKind::kOpaque},
}};

// The fields of images, or of videos. `counts` is a key of info.
struct Medium {
  std::string_view patches;
  std::string_view grids;
  std::string_view counts;
};
inline constexpr std::array<Medium, 2> kMedia = {{
    {"pixel_values", "image_grid_thws", "image_num"},
    {"pixel_values_videos", "video_grid_thws", "video_num"},
}};

absl::StatusOr<size_t> FieldNumber(std::string_view name);

// Of a built-in field, or of one that `experience` declares.
absl::StatusOr<FieldKind> KindOf(const Experience& experience, std::string_view name);
absl::Status CheckDeclared(const Declared& declared);

// How many entries an item's token fields, or its action fields, have. -1 if it has none. Refuses
// one that differs.
absl::StatusOr<int64_t> CommonLength(const Experience& item, FieldKind kind);

// Null if there is no such field, or it is not an array.
const Array* FindArray(const Experience& experience, std::string_view name);

// The name of the field that takes the most bytes, or "info".
std::string_view LargestField(const Experience& item);

// The sum of t * h * w over grids of shape [3] or [n, 3].
absl::StatusOr<int64_t> CountPatches(std::string_view field, const Array& grids);

// What the items of a table, or of a batch, must have in common to be collated.
class Schema {
 public:
  // Checks the item by itself, and against those admitted before. An error names the field, and
  // leaves the schema unfit for further use.
  absl::Status Admit(const Experience& item);

 private:
  struct Form {
    FieldKind kind;
    ElementType type;
    std::vector<int64_t> row_shape;
  };

  absl::Status AdmitForm(std::string_view name, FieldKind kind, const Array& array);

  bool empty_ = true;
  std::map<std::string, Form, std::less<>> forms_;
};

}  // namespace gradwire::experience
