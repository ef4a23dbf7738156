// What a replay buffer holds: named arrays of any element type, with loose values beside them. A
// batch is split into items, and items are collated into a batch.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>
#include "absl/status/statusor.h"
#include "gradwire/tensor.h"

namespace gradwire::experience {

// The numbers are stored and sent, and never change.
enum class ElementType : uint8_t {
  kBool = 0,
  kUint8 = 1,
  kInt8 = 2,
  kInt16 = 3,
  kInt32 = 4,
  kInt64 = 5,
  kFloat16 = 6,
  kBFloat16 = 7,
  kFloat32 = 8,
  kFloat64 = 9,
  // gradwire carries the rest, and cannot read them as masks, grids or advantages.
  kUint16 = 10,
  kUint32 = 11,
  kUint64 = 12,
  kComplex32 = 13,
  kComplex64 = 14,
  kComplex128 = 15,
  kFloat8E4m3fn = 16,
  kFloat8E4m3fnuz = 17,
  kFloat8E5m2 = 18,
  kFloat8E5m2fnuz = 19,
  kFloat8E8m0fnu = 20,
};
inline constexpr ElementType kLastElementType = ElementType::kFloat8E8m0fnu;

size_t ElementBytes(ElementType type);
// As PyTorch spells it, such as "bfloat16".
std::string_view ElementTypeName(ElementType type);
inline bool IsReadable(ElementType type) { return type <= ElementType::kFloat64; }
// Empty unless it is one of the four usual floating-point types.
std::optional<DType> AsFloatType(ElementType type);

// Contiguous and row-major.
struct Array {
  ElementType type = ElementType::kFloat32;
  std::vector<int64_t> shape = {};
  const char* data = nullptr;
  // If set, `data` is aligned and writable, and no other array uses it. Otherwise it is borrowed.
  std::shared_ptr<char[]> owner = nullptr;

  // Its elements are not initialised.
  static Array Allocate(ElementType type, std::vector<int64_t> shape);

  size_t size() const;
  std::string_view bytes() const { return {data, size() * ElementBytes(type)}; }
  // Requires a readable type.
  std::vector<double> Numbers() const;

  // These borrow, and require at least one dimension.
  Array Rows(int64_t begin, int64_t count) const;
  Array Row(int64_t index) const;

  // Itself if it has an owner, and else a copy.
  Array Owned() const;
};

struct Bytes {
  std::string data;
};

struct Value;
using List = std::vector<Value>;

// std::monostate is "none", and std::string is text. The order is stored, and never changes.
struct Value
    : std::variant<std::monostate, bool, int64_t, double, std::string, Bytes, Array, List> {
  using variant::variant;

  // Null if it holds something else.
  template <typename T>
  const T* As() const {
    return std::get_if<T>(static_cast<const variant*>(this));
  }
};

inline constexpr int kMaxListDepth = 8;

using Fields = std::map<std::string, Value, std::less<>>;

// What a field of the user's own has an entry for, along its first dimension within an item. The
// numbers are stored and sent, and never change.
enum class Per : uint8_t { kToken = 0, kAction = 1, kItem = 2 };
using Declared = std::map<std::string, Per, std::less<>>;

// A batch, or one item of it; docs/replay.md lists the fields.
struct Experience {
  Fields fields;
  Fields info;
  Declared declared = {};
};

enum class Packing : uint8_t {
  kPadded,  // Items lose their padding when split, and get it back when collated.
  kPacked,  // Items are kept as given, and collated as lists.
};

// Checks the whole batch; an error names the field. The items borrow the batch's arrays.
absl::StatusOr<std::vector<Experience>> Split(const Experience& batch, Packing packing);

// Token and action fields are padded with zeros on the left and stacked, or else listed if packed.
// Patches and grids are joined. Numbers, and tensors of one shape, in info are stacked; all else is
// listed, with none for the items that lack it. Every array of the result has an owner.
//
// The caller may hand over the `memory` that the items borrow from. Patches that lie side by side
// in it are then not copied.
absl::StatusOr<Experience> Collate(std::span<const Experience> items, Packing packing,
                                   const std::shared_ptr<std::string>& memory = nullptr);

// (reward - its group's mean) / (its group's sample standard deviation + epsilon), or without
// `scale` the difference alone. Equal `groups` mark a group. One whose rewards are equal gets
// zeros.
absl::StatusOr<std::vector<double>> GroupAdvantages(std::span<const double> rewards,
                                                    std::span<const int64_t> groups,
                                                    bool scale = true, double epsilon = 1e-6);

// A copy whose every array has an owner.
Experience Owned(const Experience& experience);

}  // namespace gradwire::experience
