#include "gradwire/experience.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/experience/fields.h"

namespace gradwire::experience {
namespace {

using Items = std::vector<Experience>;

const Value* FindValue(const Fields& fields, std::string_view name) {
  const auto found = fields.find(name);
  return found == fields.end() || found->second.As<std::monostate>() ? nullptr : &found->second;
}

// The length of a list, or the first extent of an array; -1 for anything else.
int64_t LengthOf(const Value& value) {
  if (const auto* list = value.As<List>()) return std::ssize(*list);
  const auto* array = value.As<Array>();
  return array != nullptr && !array->shape.empty() ? array->shape[0] : -1;
}

Value EntryOf(const Value& value, size_t index) {
  if (const auto* list = value.As<List>()) return (*list)[index];
  return value.As<Array>()->Row(static_cast<int64_t>(index));
}

absl::Status SplitByRow(std::string_view name, const Value& value, Items& items) {
  if (LengthOf(value) < 0) return Invalid(name, " must be a tensor or a list, one entry an item");
  if (LengthOf(value) != std::ssize(items)) {
    return Invalid(name, " has a batch size of ", LengthOf(value), ", but sequences has ",
                   items.size());
  }
  for (size_t i = 0; i < items.size(); ++i) items[i].fields.emplace(name, EntryOf(value, i));
  return absl::OkStatus();
}

// Appends every number within `value`, and says whether it holds nothing else.
bool Flatten(const Value& value, std::vector<double>& numbers) {
  if (const auto* list = value.As<List>()) {
    return std::ranges::all_of(*list, [&](const Value& part) { return Flatten(part, numbers); });
  }
  if (const auto* array = value.As<Array>(); array != nullptr && IsReadable(array->type)) {
    std::ranges::copy(array->Numbers(), std::back_inserter(numbers));
  } else if (const auto* whole = value.As<int64_t>()) {
    numbers.push_back(static_cast<double>(*whole));
  } else if (const auto* real = value.As<double>()) {
    numbers.push_back(*real);
  } else if (!value.As<std::monostate>()) {
    return false;
  }
  return std::ranges::all_of(numbers,
                             [](double x) { return x >= 0 && x < 0x1p48 && x == std::floor(x); });
}

// One item's entry in a list of grids: a tensor, none, or lists of numbers. Empty for no grids.
absl::StatusOr<std::optional<Array>> ListedGrids(const Medium& medium, const Value& entry) {
  if (const auto* array = entry.As<Array>(); array != nullptr && array->size() > 0) return *array;
  std::vector<double> numbers;
  if (!Flatten(entry, numbers) || numbers.size() % 3 != 0) {
    return Invalid(medium.grids, " must hold rows of three whole numbers: t, h and w");
  }
  if (numbers.empty()) return std::nullopt;
  Array grids = Array::Allocate(ElementType::kInt64, {std::ssize(numbers) / 3, 3});
  Convert(View(numbers), {grids.owner.get(), numbers.size(), DType::kInt64});
  return grids;
}

// Requires that info has been split.
absl::StatusOr<int64_t> GridCount(const Medium& medium, const Experience& item) {
  std::vector<double> count;
  if (!Flatten(item.info.find(medium.counts)->second, count) || count.size() != 1) {
    return Invalid(medium.counts, " in info must hold one whole number an item");
  }
  return static_cast<int64_t>(count[0]);
}

absl::Status SplitGrids(const Medium& medium, const Experience& batch, const Value& grids,
                        Items& items) {
  if (const auto* list = grids.As<List>(); list != nullptr && list->size() == items.size()) {
    for (size_t i = 0; i < items.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(const std::optional<Array> own, ListedGrids(medium, (*list)[i]));
      if (own) items[i].fields.emplace(medium.grids, *own);
    }
    return absl::OkStatus();
  }
  const auto* stacked = grids.As<Array>();
  if (stacked == nullptr) return SplitByRow(medium.grids, grids, items);
  if (stacked->shape.size() != 2) return Invalid(medium.grids, " must have the shape [n, 3]");
  if (FindValue(batch.info, medium.counts) == nullptr) {
    if (stacked->shape[0] == std::ssize(items)) return SplitByRow(medium.grids, grids, items);
    return Invalid(medium.grids, " has ", stacked->shape[0], " grids for ", items.size(),
                   " items; say how many each has with ", medium.counts, " in info");
  }
  int64_t taken = 0;
  for (Experience& item : items) {
    ABSL_ASSIGN_OR_RETURN(const int64_t count, GridCount(medium, item));
    taken += count;
    if (taken > stacked->shape[0]) break;
    if (count > 0) item.fields.emplace(medium.grids, stacked->Rows(taken - count, count));
  }
  if (taken == stacked->shape[0]) return absl::OkStatus();
  return Invalid(medium.counts, " in info does not add up to the ", stacked->shape[0], " rows of ",
                 medium.grids);
}

absl::Status SplitMedium(const Medium& medium, const Experience& batch, Items& items) {
  const Value* grids = FindValue(batch.fields, medium.grids);
  const Value* patches = FindValue(batch.fields, medium.patches);
  if (grids != nullptr) ABSL_RETURN_IF_ERROR(SplitGrids(medium, batch, *grids, items));
  // The items' own check finds grids without patches.
  if (patches == nullptr) return absl::OkStatus();
  if (grids == nullptr) return Invalid(medium.patches, " and ", medium.grids, " go together");
  const auto* rows = patches->As<Array>();
  if (rows == nullptr || rows->shape.empty()) return SplitByRow(medium.patches, *patches, items);
  int64_t taken = 0;
  for (Experience& item : items) {
    const Array* own = FindArray(item, medium.grids);
    if (own == nullptr) continue;
    ABSL_ASSIGN_OR_RETURN(const int64_t count, CountPatches(medium.grids, *own));
    taken = std::min(taken + count, int64_t{1} << 56);
    if (taken > rows->shape[0]) continue;
    item.fields.emplace(medium.patches, rows->Rows(taken - count, count));
  }
  if (taken == rows->shape[0]) return absl::OkStatus();
  return Invalid(medium.grids, " add up to ", taken, " patch rows, but ", medium.patches, " has ",
                 rows->shape[0]);
}

struct Padding {
  int64_t before = 0;
  int64_t after = 0;
};

// The zeros at each end of a mask. One that is all zeros is padding from either end.
absl::StatusOr<Padding> PaddingOf(const Experience& item, std::string_view name) {
  const Array* mask = FindArray(item, name);
  if (mask == nullptr) return Padding();
  if (!IsReadable(mask->type)) return Invalid(name, " cannot be ", ElementTypeName(mask->type));
  const std::vector<double> entries = mask->Numbers();
  const auto set = [](double entry) { return entry != 0; };
  return Padding{std::find_if(entries.begin(), entries.end(), set) - entries.begin(),
                 std::find_if(entries.rbegin(), entries.rend(), set) - entries.rbegin()};
}

// The entries of an item's token fields, or of its action fields, that are not padding.
struct Kept {
  int64_t width;
  int64_t begin = 0;
  int64_t end = 0;

  Array Of(const Array& array) const { return array.Rows(begin, end - begin); }
};

// Entries after the last action are often left undefined, and a NaN survives the product with its
// mask. So this copies an array that has one there, with zeros for what is not finite.
Array WithFiniteTail(const Array& array, int64_t tail) {
  const std::optional<DType> dtype = AsFloatType(array.type);
  if (!dtype || tail <= 0) return array;
  const Array rows = array.Rows(array.shape[0] - tail, tail);
  std::vector<double> numbers = rows.Numbers();
  const auto undefined = [](double x) { return !std::isfinite(x); };
  if (std::ranges::none_of(numbers, undefined)) return array;
  std::ranges::replace_if(numbers, undefined, 0.0);
  Array copy = array.Owned();
  Convert(View(numbers), {copy.owner.get() + (rows.data - array.data), numbers.size(), *dtype});
  return copy;
}

absl::Status Trim(Experience& item, Kept& tokens, Kept& actions) {
  ABSL_ASSIGN_OR_RETURN(const Padding unattended, PaddingOf(item, "attention_mask"));
  ABSL_ASSIGN_OR_RETURN(const Padding passive, PaddingOf(item, "action_mask"));
  // A token that is attended to is real even after the last action, as a tool's reply is.
  const int64_t after = std::min(unattended.after, passive.after);
  tokens.end = std::max<int64_t>(0, tokens.width - after);
  tokens.begin = std::min(unattended.before, tokens.end);
  actions.end = std::max<int64_t>(0, actions.width - after);
  // Actions line up with the last tokens. Those over the padding go with it, and so does one for
  // the first token if the batch had none for that.
  const int64_t room = tokens.end - tokens.begin - (actions.width < tokens.width ? 1 : 0);
  actions.begin = std::clamp<int64_t>(actions.end - room, 0, actions.end);
  if (FindArray(item, "action_mask") != nullptr) {
    actions.begin = std::min(actions.begin, passive.before);
  }
  for (auto& [name, value] : item.fields) {
    const FieldKind kind = KindOf(item, name).value();
    const Array* array = IsPadded(kind) ? value.As<Array>() : nullptr;
    if (array == nullptr) continue;
    if (kind == FieldKind::kToken) {
      value = tokens.Of(*array);
    } else {
      const int64_t tail = std::min(passive.after - after, actions.end - actions.begin);
      value = WithFiniteTail(actions.Of(*array), tail);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckAndTrim(const Experience& batch, Packing packing, Experience& item) {
  ABSL_ASSIGN_OR_RETURN(const int64_t token_width, CommonLength(item, FieldKind::kToken));
  ABSL_ASSIGN_OR_RETURN(const int64_t action_width, CommonLength(item, FieldKind::kAction));
  if (token_width < 0) return Invalid("sequences must be a tensor");
  if (action_width > token_width) {
    const auto is_action = [&](const auto& field) {
      return KindOf(item, field.first).value() == FieldKind::kAction;
    };
    return Invalid(std::ranges::find_if(item.fields, is_action)->first, " has ", action_width,
                   " actions for ", token_width, " tokens");
  }
  if (packing != Packing::kPadded) return absl::OkStatus();
  Kept tokens = {token_width};
  Kept actions = {action_width};
  ABSL_RETURN_IF_ERROR(Trim(item, tokens, actions));
  for (auto& [name, value] : item.info) {
    const auto* array = value.As<Array>();
    const auto per = item.declared.find(name);
    if (array == nullptr || array->shape.empty() ||
        (per != item.declared.end() && per->second == Per::kItem) ||
        LengthOf(batch.info.at(name)) != LengthOf(batch.fields.at("sequences")))
      continue;
    if (array->shape[0] == tokens.width || array->shape[0] == actions.width)
      value = (array->shape[0] == tokens.width ? tokens : actions).Of(*array);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Items> Split(const Experience& batch, Packing packing) {
  const Value* sequences = FindValue(batch.fields, "sequences");
  if (sequences == nullptr) return Invalid("sequences is missing");
  if (LengthOf(*sequences) < 0) return Invalid("sequences must be a tensor or a list of them");
  if (LengthOf(*sequences) > int64_t{kMaxBatchItems}) {
    return Invalid("sequences has more than the ", kMaxBatchItems, " items that a batch may have");
  }
  ABSL_RETURN_IF_ERROR(CheckDeclared(batch.declared));
  Items items(static_cast<size_t>(LengthOf(*sequences)), {{}, {}, batch.declared});
  for (const auto& [name, value] : batch.info) {
    const bool splits = LengthOf(value) == std::ssize(items);
    for (size_t i = 0; i < items.size(); ++i) {
      items[i].info.emplace(name, splits ? EntryOf(value, i) : value);
    }
  }
  for (const auto& [name, value] : batch.fields) {
    if (value.As<std::monostate>()) continue;
    ABSL_ASSIGN_OR_RETURN(const FieldKind kind, KindOf(batch, name));
    if (kind != FieldKind::kPatches && kind != FieldKind::kGrids) {
      ABSL_RETURN_IF_ERROR(SplitByRow(name, value, items));
    }
  }
  for (const Medium& medium : kMedia) ABSL_RETURN_IF_ERROR(SplitMedium(medium, batch, items));
  Schema schema;
  for (Experience& item : items) {
    ABSL_RETURN_IF_ERROR(CheckAndTrim(batch, packing, item));
    ABSL_RETURN_IF_ERROR(schema.Admit(item));
  }
  return items;
}

}  // namespace gradwire::experience
