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
  return Invalid("there is no field ", Quote(name), "; declare it, or put it into info");
}

absl::StatusOr<FieldKind> KindOf(const Experience& experience, std::string_view name) {
  if (const auto found = experience.declared.find(name); found != experience.declared.end()) {
    return std::array{FieldKind::kToken, FieldKind::kAction, FieldKind::kItem}.at(
        static_cast<size_t>(found->second));
  }
  ABSL_ASSIGN_OR_RETURN(const size_t number, FieldNumber(name));
  return kFields.at(number).kind;
}

absl::Status CheckDeclared(const Declared& declared) {
  for (const auto& [name, per] : declared) {
    if (name == "info" || std::ranges::count(kFields, name, &FieldInfo::name) > 0)
      return Invalid(name, " is built in, and cannot be declared");
    if (per > Per::kItem) return Invalid("field ", Quote(name), " is of an unknown kind");
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> CommonLength(const Experience& item, FieldKind kind) {
  std::string_view first;
  int64_t length = -1;
  for (const auto& [name, value] : item.fields) {
    const Array* array = value.As<Array>();
    if (array == nullptr || KindOf(item, name).value_or(FieldKind::kOpaque) != kind) continue;
    const int64_t own = array->shape.empty() ? 1 : array->shape[0];
    if (length >= 0 && own != length) {
      return Invalid(PlainLine(name), " has ", own, " entries an item, but ", PlainLine(first),
                     " has ", length);
    }
    if (array->shape.empty() || (array->shape.size() > 1 && !item.declared.contains(name)))
      return Invalid(PlainLine(name), " must have one dimension an item");
    first = name;
    length = own;
  }
  return length;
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

absl::Status Schema::AdmitForm(std::string_view name, FieldKind kind, const Array& array) {
  std::span<const int64_t> row_shape;
  if (kind != FieldKind::kGrids) row_shape = std::span(array.shape).subspan(1);
  auto found = forms_.find(name);
  if (found == forms_.end()) {
    if (!empty_ && IsPadded(kind)) return Invalid(PlainLine(name), " is not in the other items");
    found =
        forms_.emplace(name, Form{kind, array.type, {row_shape.begin(), row_shape.end()}}).first;
  }
  const Form& form = found->second;
  if (kind != form.kind)
    return Invalid(PlainLine(name), " is declared as another kind in the other items");
  if (array.type != form.type) {
    return Invalid(PlainLine(name), " has dtype ", ElementTypeName(array.type),
                   ", but the other items have ", ElementTypeName(form.type));
  }
  if (std::ranges::equal(row_shape, form.row_shape)) return absl::OkStatus();
  return Invalid(PlainLine(name), " has rows of shape [", absl::StrJoin(row_shape, ", "),
                 "], but the other items have [", absl::StrJoin(form.row_shape, ", "), "]");
}

absl::Status Schema::Admit(const Experience& item) {
  ABSL_RETURN_IF_ERROR(CheckDeclared(item.declared));
  for (const auto& [name, value] : item.fields) {
    ABSL_ASSIGN_OR_RETURN(const FieldKind kind, KindOf(item, name));
    if (kind == FieldKind::kOpaque || kind == FieldKind::kItem || value.As<std::monostate>())
      continue;
    const Array* array = value.As<Array>();
    if (array == nullptr || array->shape.empty())
      return Invalid(PlainLine(name), " must be a tensor");
    ABSL_RETURN_IF_ERROR(AdmitForm(name, kind, *array));
    if (name == "advantages") ABSL_RETURN_IF_ERROR(CheckAdvantages(*array));
    if (name == "action_mask") ABSL_RETURN_IF_ERROR(CheckActionMask(*array));
  }
  if (FindArray(item, "sequences") == nullptr) return Invalid("sequences is missing");
  for (const auto& [name, form] : forms_) {
    if (IsPadded(form.kind) &&
        (FindArray(item, name) == nullptr || KindOf(item, name).value() != form.kind))
      return Invalid(PlainLine(name), " is missing");
  }
  empty_ = false;
  ABSL_RETURN_IF_ERROR(CommonLength(item, FieldKind::kToken).status());
  ABSL_RETURN_IF_ERROR(CommonLength(item, FieldKind::kAction).status());
  for (const Medium& medium : kMedia) ABSL_RETURN_IF_ERROR(CheckMedium(item, medium));
  return absl::OkStatus();
}

}  // namespace gradwire::experience
