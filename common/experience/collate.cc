#include "gradwire/experience.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <optional>
#include <set>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/experience/fields.h"

namespace gradwire::experience {
namespace {

// One value an item.
using Column = std::vector<const Value*>;

Column ColumnOf(std::span<const Experience> items, Fields Experience::* part,
                std::string_view name) {
  static const Value kNone;
  Column column;
  for (const Experience& item : items) {
    const auto found = (item.*part).find(name);
    column.push_back(found != (item.*part).end() ? &found->second : &kNone);
  }
  return column;
}

template <typename... Types>
bool AllHold(const Column& column) {
  return std::ranges::all_of(
      column, [](const Value* value) { return ((value->As<Types>() != nullptr) || ...); });
}

Value OwnedValue(const Value& value) {
  if (const auto* array = value.As<Array>()) return array->Owned();
  const auto* list = value.As<List>();
  if (list == nullptr) return value;
  List copy;
  std::ranges::transform(*list, std::back_inserter(copy), OwnedValue);
  return copy;
}

List Listed(const Column& column) {
  List list;
  for (const Value* value : column) list.push_back(OwnedValue(*value));
  return list;
}

Array PadLeft(const Column& column) {
  int64_t longest = 0;
  for (const Value* value : column) longest = std::max(longest, value->As<Array>()->shape[0]);
  std::vector<int64_t> shape = column[0]->As<Array>()->shape;
  shape[0] = longest;
  shape.insert(shape.begin(), std::ssize(column));
  Array padded = Array::Allocate(column[0]->As<Array>()->type, std::move(shape));
  const size_t row_bytes = padded.bytes().size() / column.size();
  char* out = padded.owner.get();
  for (const Value* value : column) {
    const std::string_view bytes = value->As<Array>()->bytes();
    out = std::ranges::copy(bytes, std::fill_n(out, row_bytes - bytes.size(), 0)).out;
  }
  return padded;
}

// The column's arrays one after another, as `shape`.
Array Joined(const Column& column, ElementType type, std::vector<int64_t> shape) {
  Array joined = Array::Allocate(type, std::move(shape));
  char* out = joined.owner.get();
  for (const Value* value : column) {
    if (const auto* array = value->As<Array>()) out = std::ranges::copy(array->bytes(), out).out;
  }
  return joined;
}

// Where the column's arrays start in `memory`, if they are one aligned stretch of it. A short one
// is not worth keeping the rest for.
char* JoinedAlready(const Column& column, std::string& memory) {
  const char* first = nullptr;
  size_t bytes = 0;
  for (const Value* value : column) {
    const auto* array = value->As<Array>();
    if (array == nullptr) continue;
    if (first == nullptr) first = array->data;
    if (array->data != first + bytes) return nullptr;
    bytes += array->bytes().size();
  }
  const bool aligned = std::bit_cast<uintptr_t>(first) % alignof(std::max_align_t) == 0;
  return aligned && bytes > memory.size() / 4 ? memory.data() + (first - memory.data()) : nullptr;
}

Array JoinRows(const Column& column, FieldKind kind, const std::shared_ptr<std::string>& memory) {
  std::vector<int64_t> shape = {0, 3};
  ElementType type = {};
  int64_t rows = 0;
  for (const Value* value : column) {
    const auto* array = value->As<Array>();
    if (array == nullptr) continue;
    type = array->type;
    if (kind == FieldKind::kPatches) shape = array->shape;
    rows += kind == FieldKind::kPatches ? array->shape[0] : static_cast<int64_t>(array->size() / 3);
  }
  shape[0] = rows;
  char* const joined = memory ? JoinedAlready(column, *memory) : nullptr;
  return joined != nullptr ? Array{type, shape, joined, {memory, joined}}
                           : Joined(column, type, shape);
}

template <typename T>
Array NumberVector(const Column& column, ElementType type) {
  Array vector = Array::Allocate(type, {std::ssize(column)});
  T* out = reinterpret_cast<T*>(vector.owner.get());
  for (const Value* value : column) {
    const auto* whole = value->As<int64_t>();
    const auto* real = value->As<double>();
    *out++ = whole != nullptr  ? static_cast<T>(*whole)
             : real != nullptr ? static_cast<T>(*real)
                               : static_cast<T>(*value->As<bool>());
  }
  return vector;
}

// Numbers and tensors that have one shape and several types, as int64 or float64. Or nothing.
std::optional<Array> Promoted(const Column& column) {
  if (!AllHold<bool, int64_t, double, Array>(column)) return std::nullopt;
  std::vector<Array> arrays;
  bool real = false;
  for (const Value* value : column) {
    const auto* own = value->As<Array>();
    const Array& array = arrays.emplace_back(
        own != nullptr        ? *own
        : value->As<double>() ? NumberVector<double>({value}, ElementType::kFloat64)
                              : NumberVector<int64_t>({value}, ElementType::kInt64));
    if (own == nullptr) arrays.back().shape.clear();
    if (!IsReadable(array.type) || array.shape != arrays[0].shape) return std::nullopt;
    real = real || AsFloatType(array.type);
  }
  std::vector<int64_t> shape = arrays[0].shape;
  shape.insert(shape.begin(), std::ssize(column));
  Array joined = Array::Allocate(real ? ElementType::kFloat64 : ElementType::kInt64, shape);
  MutableTensorView rest = {joined.owner.get(), joined.size(),
                            real ? DType::kFloat64 : DType::kInt64};
  for (const Array& array : arrays) {
    // float64 does not hold every int64.
    const std::vector<double> numbers = array.Numbers();
    Convert(array.type == ElementType::kInt64 ? View(array.bytes(), DType::kInt64) : View(numbers),
            rest.Slice(0, array.size()));
    rest = rest.Slice(array.size(), rest.size - array.size());
  }
  return joined;
}

// One value an item, of any kind.
Value Stacked(const Column& column) {
  if (AllHold<bool>(column)) return NumberVector<bool>(column, ElementType::kBool);
  if (AllHold<bool, int64_t>(column)) return NumberVector<int64_t>(column, ElementType::kInt64);
  if (AllHold<bool, int64_t, double>(column)) {
    return NumberVector<double>(column, ElementType::kFloat64);
  }
  const auto* first = column[0]->As<Array>();
  const auto like_first = [first](const Value* value) {
    return value->As<Array>()->type == first->type && value->As<Array>()->shape == first->shape;
  };
  if (AllHold<Array>(column) && std::ranges::all_of(column, like_first)) {
    std::vector<int64_t> shape = first->shape;
    shape.insert(shape.begin(), std::ssize(column));
    return Joined(column, first->type, shape);
  }
  if (std::optional<Array> promoted = Promoted(column)) return *std::move(promoted);
  return Listed(column);
}

// Whether they are tensors with an entry for each token of their item, or each for each action.
bool LinesUp(const Column& column, std::span<const Experience> items) {
  if (!AllHold<Array>(column)) return false;
  const Array& first = *column[0]->As<Array>();
  const auto with = [&](FieldKind kind) {
    for (size_t i = 0; i < items.size(); ++i) {
      const Array& own = *column[i]->As<Array>();
      if (own.shape.empty() || own.type != first.type ||
          !std::ranges::equal(std::span(own.shape).subspan(1), std::span(first.shape).subspan(1)) ||
          own.shape[0] != CommonLength(items[i], kind).value())
        return false;
    }
    return true;
  };
  return with(FieldKind::kToken) || with(FieldKind::kAction);
}

Value CollateField(const Column& column, FieldKind kind, Packing packing,
                   const std::shared_ptr<std::string>& memory) {
  if (kind == FieldKind::kItem) return Stacked(column);
  if (kind == FieldKind::kPatches || kind == FieldKind::kGrids)
    return JoinRows(column, kind, memory);
  if (kind == FieldKind::kOpaque || packing == Packing::kPacked) return Listed(column);
  return PadLeft(column);
}

}  // namespace

absl::StatusOr<Experience> Collate(std::span<const Experience> items, Packing packing,
                                   const std::shared_ptr<std::string>& memory) {
  if (items.empty()) return Invalid("there are no items to collate");
  Schema schema;
  Experience batch;
  std::set<std::string_view> field_names;
  std::set<std::string_view> info_names;
  for (const Experience& item : items) {
    ABSL_RETURN_IF_ERROR(schema.Admit(item));
    for (const auto& [name, value] : item.fields) field_names.insert(name);
    for (const auto& [name, value] : item.info) info_names.insert(name);
    for (const auto& [name, per] : item.declared) {
      if (batch.declared.emplace(name, per).first->second != per)
        return Invalid(PlainLine(name), " is declared as another kind in the other items");
    }
  }
  for (std::string_view name : field_names) {
    const Column column = ColumnOf(items, &Experience::fields, name);
    if (AllHold<std::monostate>(column)) continue;
    batch.fields.emplace(name, CollateField(column, KindOf(batch, name).value(), packing, memory));
  }
  for (std::string_view name : info_names) {
    const Column column = ColumnOf(items, &Experience::info, name);
    const bool padded = packing == Packing::kPadded && LinesUp(column, items);
    batch.info.emplace(name, padded ? PadLeft(column) : Stacked(column));
  }
  return batch;
}

Experience Owned(const Experience& experience) {
  Experience copy = {{}, {}, experience.declared};
  for (const auto& [name, value] : experience.fields) copy.fields.emplace(name, OwnedValue(value));
  for (const auto& [name, value] : experience.info) copy.info.emplace(name, OwnedValue(value));
  return copy;
}

}  // namespace gradwire::experience
