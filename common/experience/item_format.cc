#include "common/experience/item_format.h"

#include <algorithm>
#include <bit>

#include "common/base/buffer_pool.h"
#include "common/base/bytes.h"
#include "common/base/errors.h"
#include "gradwire/tensor.h"

namespace gradwire::experience {
namespace {

constexpr uint8_t kItemFormat = 1;
// An item has this format only if it has declared fields. Each has this number plus its kind, and
// then its name.
constexpr uint8_t kDeclaringFormat = 2;
constexpr uint8_t kFirstDeclaredNumber = 128;

enum class ValueTag : uint8_t { kNone, kBool, kInteger, kReal, kText, kBytes, kArray, kList };

// Without an output it only measures, so that the real pass allocates once.
class ItemWriter {
 public:
  explicit ItemWriter(std::string* out) : out_(out) {}

  absl::Status Write(const Experience& item) {
    const auto own = [&](const auto& field) { return item.declared.contains(field.first); };
    Byte(std::ranges::any_of(item.fields, own) ? kDeclaringFormat : kItemFormat);
    const auto present = [](const auto& field) { return field.second.index() != 0; };
    Varint(static_cast<uint64_t>(std::ranges::count_if(item.fields, present)));
    for (const auto& [name, value] : item.fields) {
      if (value.As<std::monostate>()) continue;
      if (const auto declared = item.declared.find(name); declared != item.declared.end()) {
        Byte(kFirstDeclaredNumber + static_cast<size_t>(declared->second));
        Sized(name);
      } else {
        ABSL_ASSIGN_OR_RETURN(const size_t field, FieldNumber(name));
        Byte(field);
      }
      ABSL_RETURN_IF_ERROR(InContext(name, Write(value, 0)));
    }
    Varint(item.info.size());
    for (const auto& [name, value] : item.info) {
      Sized(name);
      if (absl::Status status = Write(value, 0); !status.ok()) {
        return InContext("info " + Quote(name), status);
      }
    }
    return absl::OkStatus();
  }

  size_t size() const { return size_; }

 private:
  void Raw(std::string_view bytes) {
    size_ += bytes.size();
    if (out_ != nullptr) out_->append(bytes);
  }
  template <typename T>
  void Fixed(T value) {
    Raw({reinterpret_cast<const char*>(&value), sizeof(value)});
  }
  void Byte(size_t value) { Fixed(static_cast<uint8_t>(value)); }
  void Varint(uint64_t value) {
    size_ += VarintBytes(value);
    if (out_ != nullptr) AppendVarint(value, *out_);
  }
  void Sized(std::string_view bytes) {
    Varint(bytes.size());
    Raw(bytes);
  }

  absl::Status Write(const Value& value, int depth) {
    if (++values_ > kMaxValuesInItem || depth > kMaxListDepth) {
      return Invalid("an item takes up to ", kMaxValuesInItem, " values, in lists up to ",
                     kMaxListDepth, " deep");
    }
    Byte(value.index());
    if (const auto* flag = value.As<bool>()) Byte(*flag ? 1 : 0);
    if (const auto* whole = value.As<int64_t>()) Fixed(*whole);
    if (const auto* real = value.As<double>()) Fixed(*real);
    if (const auto* text = value.As<std::string>()) Sized(*text);
    if (const auto* bytes = value.As<Bytes>()) Sized(bytes->data);
    if (const auto* array = value.As<Array>()) {
      ABSL_RETURN_IF_ERROR(ValidateShape(array->shape));
      Fixed(array->type);
      Byte(array->shape.size());
      for (int64_t extent : array->shape) Varint(static_cast<uint64_t>(extent));
      Raw(array->bytes());
    }
    if (const auto* list = value.As<List>()) {
      Varint(list->size());
      for (const Value& entry : *list) ABSL_RETURN_IF_ERROR(Write(entry, depth + 1));
    }
    return absl::OkStatus();
  }

  std::string* out_;
  size_t size_ = 0;
  size_t values_ = 0;
};

class ItemReader {
 public:
  ItemReader(std::string_view bytes, Patches* cut_out) : reader_(bytes), cut_out_(cut_out) {}

  absl::StatusOr<Experience> Read() {
    ABSL_ASSIGN_OR_RETURN(const uint8_t format, reader_.Fixed<uint8_t>());
    if (format != kItemFormat && format != kDeclaringFormat)
      return Damaged("it has format ", format, ", which is unknown");
    Experience item;
    for (Fields* fields : {&item.fields, &item.info}) {
      ABSL_ASSIGN_OR_RETURN(const uint64_t count, reader_.Varint());
      for (uint64_t i = 0; i < count; ++i) {
        ABSL_ASSIGN_OR_RETURN(const auto name,
                              fields == &item.info ? Sized() : FieldName(format, item));
        const auto* medium = std::ranges::find(kMedia, name, &Medium::patches);
        const bool apart = cut_out_ != nullptr && fields == &item.fields && medium != kMedia.end();
        elements_ = apart ? &cut_out_->at(medium - kMedia.begin()) : nullptr;
        ABSL_ASSIGN_OR_RETURN(Value value, ReadValue(0));
        if (!fields->emplace(name, std::move(value)).second) return Damaged("a name comes twice");
      }
    }
    if (!reader_.rest().empty()) return Damaged("it has bytes after its end");
    return item;
  }

 private:
  absl::StatusOr<std::string_view> Sized() {
    ABSL_ASSIGN_OR_RETURN(const uint64_t length, reader_.Varint());
    return reader_.Take(length);
  }

  absl::StatusOr<std::string_view> FieldName(uint8_t format, Experience& item) {
    ABSL_ASSIGN_OR_RETURN(const uint8_t field, reader_.Fixed<uint8_t>());
    if (const auto per = static_cast<Per>(field - kFirstDeclaredNumber);
        format == kDeclaringFormat && per <= Per::kItem) {
      ABSL_ASSIGN_OR_RETURN(const std::string_view name, Sized());
      item.declared.emplace(name, per);
      return name;
    }
    if (field >= kFields.size()) return Damaged("it has field ", field, ", which is unknown");
    return kFields.at(field).name;
  }

  absl::StatusOr<std::string_view> Elements(size_t bytes) {
    if (elements_ == nullptr) return reader_.Take(bytes);
    ByteReader apart(*elements_);
    absl::StatusOr<std::string_view> taken = apart.Take(bytes);
    *elements_ = apart.rest();
    return taken;
  }

  absl::StatusOr<Value> ReadArray() {
    Array array;
    ABSL_ASSIGN_OR_RETURN(array.type, reader_.Fixed<ElementType>());
    ABSL_ASSIGN_OR_RETURN(const uint8_t dimensions, reader_.Fixed<uint8_t>());
    if (array.type > kLastElementType) return Damaged("an array has an unknown dtype");
    array.shape.resize(dimensions);
    for (int64_t& extent : array.shape) {
      ABSL_ASSIGN_OR_RETURN(extent, reader_.Varint());
    }
    ABSL_RETURN_IF_ERROR(ValidateShape(array.shape));
    ABSL_ASSIGN_OR_RETURN(const auto bytes, Elements(array.size() * ElementBytes(array.type)));
    array.data = std::to_address(bytes.begin());
    return array;
  }

  absl::StatusOr<Value> ReadList(int depth) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t count, reader_.Varint());
    List list;
    while (list.size() < count) {
      ABSL_ASSIGN_OR_RETURN(list.emplace_back(), ReadValue(depth + 1));
    }
    return list;
  }

  absl::StatusOr<Value> ReadValue(int depth) {
    if (++values_ > kMaxValuesInItem || depth > kMaxListDepth) {
      return Damaged("it has too many values, or lists that are too deep");
    }
    ABSL_ASSIGN_OR_RETURN(const ValueTag tag, reader_.Fixed<ValueTag>());
    switch (tag) {
      case ValueTag::kNone:
        return Value();
      case ValueTag::kBool: {
        ABSL_ASSIGN_OR_RETURN(const uint8_t flag, reader_.Fixed<uint8_t>());
        return Value(flag != 0);
      }
      case ValueTag::kInteger:
      case ValueTag::kReal: {
        ABSL_ASSIGN_OR_RETURN(const int64_t bits, reader_.Fixed<int64_t>());
        return tag == ValueTag::kInteger ? Value(bits) : Value(std::bit_cast<double>(bits));
      }
      case ValueTag::kText:
      case ValueTag::kBytes: {
        ABSL_ASSIGN_OR_RETURN(const std::string_view bytes, Sized());
        if (tag == ValueTag::kText) return Value(std::string(bytes));
        return Value(Bytes{std::string(bytes)});
      }
      case ValueTag::kArray:
        return ReadArray();
      case ValueTag::kList:
        return ReadList(depth);
    }
    return Damaged("a value has an unknown tag");
  }

  ByteReader reader_;
  Patches* cut_out_;
  std::string_view* elements_ = nullptr;  // Of the present field, if they are not in the item.
  size_t values_ = 0;
};

absl::StatusOr<Experience> ReadItem(std::string_view bytes, Patches* cut_out) {
  absl::StatusOr<Experience> item = ItemReader(bytes, cut_out).Read();
  if (!item.ok()) return Damaged("bad item: ", item.status().message());
  return item;
}

}  // namespace

absl::StatusOr<std::string> EncodeItems(std::span<const Experience> items) {
  std::vector<size_t> sizes;
  size_t total = 0;
  for (const Experience& item : items) {
    ItemWriter measure(nullptr);
    ABSL_RETURN_IF_ERROR(measure.Write(item));
    total += VarintBytes(sizes.emplace_back(measure.size())) + measure.size();
  }
  std::string bytes = ReusedString(total);
  for (size_t i = 0; i < items.size(); ++i) {
    AppendVarint(sizes[i], bytes);
    ABSL_RETURN_IF_ERROR(ItemWriter(&bytes).Write(items[i]));
  }
  return bytes;
}

absl::StatusOr<std::vector<std::string_view>> SeparateItems(std::string_view bytes,
                                                            size_t max_items) {
  std::vector<std::string_view> items;
  for (ByteReader reader(bytes); !reader.rest().empty();) {
    if (items.size() == max_items) return OverLimit("a call takes up to ", max_items, " items");
    ABSL_ASSIGN_OR_RETURN(const uint64_t length, reader.Varint());
    ABSL_ASSIGN_OR_RETURN(items.emplace_back(), reader.Take(length));
  }
  return items;
}

absl::StatusOr<Experience> DecodeItem(std::string_view bytes) { return ReadItem(bytes, nullptr); }

absl::StatusOr<Experience> DecodeItem(std::string_view bytes, Patches& patches) {
  return ReadItem(bytes, &patches);
}

Patches PatchesIn(std::string_view item) {
  const Experience decoded = DecodeItem(item).value();
  Patches patches;
  std::ranges::transform(kMedia, patches.begin(), [&](const Medium& medium) {
    const Array* array = FindArray(decoded, medium.patches);
    return array != nullptr ? array->bytes() : item.substr(item.size());
  });
  return patches;
}

}  // namespace gradwire::experience
