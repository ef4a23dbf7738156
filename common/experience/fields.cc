#include "common/experience/fields.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "common/base/errors.h"

namespace gradwire::experience {
namespace {

// Far above any real advantage or mask, and low enough that no weighted sum of squares overflows.
constexpr double kMaxWeighedMagnitude = 0x1p128;

absl::Status CheckAdvantages(const Array& advantages) {
  const std::optional<DType> dtype = AsFloatType(advantages.type);
  if (!dtype) return Invalid("advantages must be floats, not ", ElementTypeName(advantages.type));
  if (Peak(View(advantages.bytes(), *dtype)) <= kMaxWeighedMagnitude) return absl::OkStatus();
  return Invalid("advantages has a value that is not finite, or is beyond the range of float32");
}

absl::Status CheckActionMask(const Array& mask) {
  const auto weight = [](double x) { return x >= 0 && x <= kMaxWeighedMagnitude; };
  if (mask.type <= ElementType::kUint8) return absl::OkStatus();
  if (IsReadable(mask.type) && std::ranges::all_of(mask.Numbers(), weight)) return absl::OkStatus();
  return Invalid("action_mask must hold finite numbers that are not negative");
}

absl::Status CheckMedium(const Experience& item, const Medium& medium) {
  const Array* patches = FindArray(item, medium.patches);
  const Array* grids = FindArray(item, medium.grids);
  if (patches == nullptr && grids == nullptr) return absl::OkStatus();
  if (patches == nullptr || grids == nullptr) {
    return Invalid(medium.patches, " and ", medium.grids, " go together");
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t rows, CountPatches(medium.grids, *grids));
  if (rows == patches->shape[0]) return absl::OkStatus();
  return Invalid(medium.grids, " add up to ", rows, " patch rows, but ", medium.patches, " has ",
                 patches->shape[0]);
}

absl::Status CheckLengths(const Experience& item, FieldKind kind) {
  std::string_view first;
  int64_t length = 0;
  for (const FieldInfo& field : kFields) {
    const Array* array = field.kind == kind ? FindArray(item, field.name) : nullptr;
    if (array == nullptr) continue;
    if (array->shape.size() != 1) return Invalid(field.name, " must have one dimension an item");
    if (first.empty()) {
      first = field.name;
      length = array->shape[0];
    } else if (array->shape[0] != length) {
      return Invalid(field.name, " has ", array->shape[0], " entries an item, but ", first, " has ",
                     length);
    }
  }
  return absl::OkStatus();
}

size_t BytesIn(const Value& value) {
  if (const auto* array = value.As<Array>()) return array->bytes().size();
  if (const auto* text = value.As<std::string>()) return text->size();
  if (const auto* bytes = value.As<Bytes>()) return bytes->data.size();
  size_t total = 1;
  if (const auto* list = value.As<List>()) {
    for (const Value& entry : *list) total += BytesIn(entry);
  }
  return total;
}

}  // namespace

std::string_view LargestField(const Experience& item) {
  std::pair<size_t, std::string_view> largest = {0, "info"};
  for (const auto& [name, value] : item.info) largest.first += BytesIn(value);
  for (const auto& [name, value] : item.fields) largest = std::max(largest, {BytesIn(value), name});
  return largest.second;
}

absl::StatusOr<size_t> FieldNumber(std::string_view name) {
  const auto* found = std::ranges::find(kFields, name, &FieldInfo::name);
  if (found != kFields.end()) return found - kFields.begin();
  return Invalid("there is no field ", Quote(name), "; other values go into info");
}

const Array* FindArray(const Experience& experience, std::string_view name) {
  const auto found = experience.fields.find(name);
  return found != experience.fields.end() ? found->second.As<Array>() : nullptr;
}

absl::StatusOr<int64_t> CountPatches(std::string_view field, const Array& grids) {
  if (grids.shape.empty() || grids.shape.size() > 2 || grids.shape.back() != 3 ||
      !IsReadable(grids.type)) {
    return Invalid(field, " must hold rows of three numbers: t, h and w");
  }
  const std::vector<double> numbers = grids.Numbers();
  double patches = 0;
  for (size_t i = 0; i < numbers.size(); i += 3) {
    patches += numbers[i] * numbers[i + 1] * numbers[i + 2];
  }
  const auto whole = [](double x) { return x >= 0 && x == std::floor(x); };
  if (!std::ranges::all_of(numbers, whole) || !(patches < 0x1p48)) {
    return Invalid(field, " must hold whole numbers that are neither negative nor huge");
  }
  return static_cast<int64_t>(patches);
}

absl::Status Schema::AdmitForm(size_t field, const Array& array) {
  const std::string_view name = kFields.at(field).name;
  std::optional<Form>& form = forms_.at(field);
  std::span<const int64_t> row_shape;
  if (kFields.at(field).kind == FieldKind::kPatches) row_shape = std::span(array.shape).subspan(1);
  if (!form) {
    if (!empty_ && kFields.at(field).padded()) return Invalid(name, " is not in the other items");
    form = {array.type, {row_shape.begin(), row_shape.end()}};
  }
  if (array.type != form->type) {
    return Invalid(name, " has dtype ", ElementTypeName(array.type), ", but the other items have ",
                   ElementTypeName(form->type));
  }
  if (std::ranges::equal(row_shape, form->row_shape)) return absl::OkStatus();
  return Invalid(name, " has rows of shape [", absl::StrJoin(row_shape, ", "),
                 "], but the other items have [", absl::StrJoin(form->row_shape, ", "), "]");
}

absl::Status Schema::Admit(const Experience& item) {
  std::array<bool, kFields.size()> seen = {};
  for (const auto& [name, value] : item.fields) {
    ABSL_ASSIGN_OR_RETURN(const size_t field, FieldNumber(name));
    if (kFields.at(field).kind == FieldKind::kOpaque || value.As<std::monostate>()) continue;
    const Array* array = value.As<Array>();
    if (array == nullptr || array->shape.empty()) return Invalid(name, " must be a tensor");
    ABSL_RETURN_IF_ERROR(AdmitForm(field, *array));
    if (name == "advantages") ABSL_RETURN_IF_ERROR(CheckAdvantages(*array));
    if (name == "action_mask") ABSL_RETURN_IF_ERROR(CheckActionMask(*array));
    seen.at(field) = true;
  }
  for (size_t field = 0; field < kFields.size(); ++field) {
    const bool needed = field == 0 || (kFields.at(field).padded() && forms_.at(field));
    if (needed && !seen.at(field)) return Invalid(kFields.at(field).name, " is missing");
  }
  empty_ = false;
  ABSL_RETURN_IF_ERROR(CheckLengths(item, FieldKind::kToken));
  ABSL_RETURN_IF_ERROR(CheckLengths(item, FieldKind::kAction));
  for (const Medium& medium : kMedia) ABSL_RETURN_IF_ERROR(CheckMedium(item, medium));
  return absl::OkStatus();
}

}  // namespace gradwire::experience
