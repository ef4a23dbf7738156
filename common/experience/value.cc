#include "gradwire/experience.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/log/check.h"
#include "common/base/buffer_pool.h"

namespace gradwire::experience {
namespace {

constexpr std::array<std::pair<std::string_view, size_t>, 21> kElementTypes = {{
    {"bool", 1},           {"uint8", 1},           {"int8", 1},        {"int16", 2},
    {"int32", 4},          {"int64", 8},           {"float16", 2},     {"bfloat16", 2},
    {"float32", 4},        {"float64", 8},         {"uint16", 2},      {"uint32", 4},
    {"uint64", 8},         {"complex32", 4},       {"complex64", 8},   {"complex128", 16},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1}, {"float8_e5m2", 1}, {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
}};

template <typename T>
void ReadIntegers(const char* data, std::span<double> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    T value;
    std::memcpy(&value, data + i * sizeof(T), sizeof(T));
    out[i] = static_cast<double>(value);
  }
}

size_t ProductOf(std::span<const int64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), size_t{1}, std::multiplies());
}

}  // namespace

size_t ElementBytes(ElementType type) { return kElementTypes.at(static_cast<size_t>(type)).second; }

std::string_view ElementTypeName(ElementType type) {
  return kElementTypes.at(static_cast<size_t>(type)).first;
}

std::optional<DType> AsFloatType(ElementType type) {
  switch (type) {
    case ElementType::kFloat16:
      return DType::kFloat16;
    case ElementType::kBFloat16:
      return DType::kBFloat16;
    case ElementType::kFloat32:
      return DType::kFloat32;
    case ElementType::kFloat64:
      return DType::kFloat64;
    default:
      return std::nullopt;
  }
}

Array Array::Allocate(ElementType type, std::vector<int64_t> shape) {
  const size_t bytes = ProductOf(shape) * ElementBytes(type);
  const std::shared_ptr<char[]> memory = SharedMemory(bytes);
  return {type, std::move(shape), memory.get(), memory};
}

size_t Array::size() const { return ProductOf(shape); }

std::vector<double> Array::Numbers() const {
  CHECK(IsReadable(type));
  std::vector<double> numbers(size());
  if (const std::optional<DType> dtype = AsFloatType(type)) {
    Convert({data, numbers.size(), *dtype}, MutableView(numbers));
  } else if (type == ElementType::kInt64) {
    ReadIntegers<int64_t>(data, numbers);
  } else if (type == ElementType::kInt32) {
    ReadIntegers<int32_t>(data, numbers);
  } else if (type == ElementType::kInt16) {
    ReadIntegers<int16_t>(data, numbers);
  } else if (type == ElementType::kInt8) {
    ReadIntegers<int8_t>(data, numbers);
  } else {
    ReadIntegers<uint8_t>(data, numbers);
  }
  return numbers;
}

Array Array::Rows(int64_t begin, int64_t count) const {
  const size_t row_bytes = ProductOf(std::span(shape).subspan(1)) * ElementBytes(type);
  Array rows = {type, shape, data + static_cast<size_t>(begin) * row_bytes};
  rows.shape[0] = count;
  return rows;
}

Array Array::Row(int64_t index) const {
  Array row = Rows(index, 1);
  row.shape.erase(row.shape.begin());
  return row;
}

Array Array::Owned() const {
  if (owner) return *this;
  Array copy = Allocate(type, shape);
  std::ranges::copy(bytes(), copy.owner.get());
  return copy;
}

}  // namespace gradwire::experience
