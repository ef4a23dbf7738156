// Borrowed, contiguous arrays of numbers: how tensors enter and leave gradwire without a copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace gradwire {

// The numbers are stored in encoded tensors and never change.
enum class DType : uint8_t {
  kFloat32 = 0,
  kFloat64 = 1,
  kFloat16 = 2,
  kBFloat16 = 3,
  kInt64 = 4,
};
inline constexpr DType kLastDType = DType::kInt64;

size_t ByteWidth(DType dtype);
std::string_view DTypeName(DType dtype);

// The type in which sums and published weights of `dtype` are held: float64 for float64 and int64,
// otherwise float32.
DType HeldAs(DType dtype);

// The largest magnitude that is finite both as `dtype` and as float32.
float LargestFinite(DType dtype);

// `data` need not be aligned, so a view can point into a received message.
struct TensorView {
  const void* data = nullptr;
  size_t size = 0;
  DType dtype = DType::kFloat32;

  TensorView Slice(size_t begin, size_t count) const {
    return {static_cast<const char*>(data) + begin * ByteWidth(dtype), count, dtype};
  }
  std::string_view bytes() const {
    return {static_cast<const char*>(data), size * ByteWidth(dtype)};
  }
};

// `data` is aligned for `dtype`.
struct MutableTensorView {
  void* data = nullptr;
  size_t size = 0;
  DType dtype = DType::kFloat32;

  // NOLINTNEXTLINE(google-explicit-constructor): the same conversion as T* to const T*.
  operator TensorView() const { return {data, size, dtype}; }
  MutableTensorView Slice(size_t begin, size_t count) const {
    return {static_cast<char*>(data) + begin * ByteWidth(dtype), count, dtype};
  }
};

inline TensorView View(std::span<const float> x) { return {x.data(), x.size(), DType::kFloat32}; }
inline TensorView View(std::span<const double> x) { return {x.data(), x.size(), DType::kFloat64}; }
inline TensorView View(std::string_view bytes, DType dtype) {
  return {std::to_address(bytes.begin()), bytes.size() / ByteWidth(dtype), dtype};
}
inline MutableTensorView MutableView(std::span<float> x) {
  return {x.data(), x.size(), DType::kFloat32};
}
inline MutableTensorView MutableView(std::span<double> x) {
  return {x.data(), x.size(), DType::kFloat64};
}

// Copies between views of equal size, rounding to the nearest value of the target type.
void Convert(TensorView from, MutableTensorView to);

// The largest magnitude in `view`; infinite or NaN if any entry is.
double Peak(TensorView view);

// Loops that convert as they go work on this many entries at a time, which fits the L1 cache.
inline constexpr size_t kBlockSize = 2048;

}  // namespace gradwire
