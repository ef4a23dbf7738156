// How tensors enter and leave gradwire: as borrowed, contiguous arrays, with a layout that gives
// their names, shapes and types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>
#include "absl/status/status.h"

namespace gradwire {

// The numbers are stored in encoded tensors and never change.
enum class DType : uint8_t {
  kFloat32 = 0,
  kFloat64 = 1,
  kFloat16 = 2,
  kBFloat16 = 3,
  kInt64 = 4,
  kInt32 = 5,
  kInt16 = 6,
  kInt8 = 7,
  kUInt64 = 8,
  kUInt32 = 9,
  kUInt16 = 10,
  kUInt8 = 11,
  kBool = 12,
  // Only in the layouts of jobs and checkpoints that releases up to a8798cb have stored. A view of
  // any integer type fits it.
  kIntegerAsFloat64 = 13,
};
inline constexpr DType kLastDType = DType::kIntegerAsFloat64;

inline bool IsFloat(DType dtype) { return dtype <= DType::kBFloat16; }
size_t ByteWidth(DType dtype);
std::string_view DTypeName(DType dtype);

// The type in which sums and published weights of `dtype` are held: float32 for the narrower
// floats, and otherwise `dtype` itself.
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

// Whether Convert would leave `to` as it is.
bool EqualsRounded(TensorView from, TensorView to);

// The largest magnitude in `view`; infinite or NaN if any entry is.
double Peak(TensorView view);

// Loops that convert as they go work on this many entries at a time, which fits the L1 cache.
inline constexpr size_t kBlockSize = 2048;

inline constexpr size_t kMaxTensorElements = size_t{1} << 31;
inline constexpr size_t kMaxDimensions = 16;
inline constexpr size_t kMaxTensorNameBytes = 256;

enum class Role : uint8_t {
  kParameter,
  kBuffer,  // Travels whole, whatever the compressor. Floats are averaged, and integers are the
            // lowest rank's.
};

struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;  // Empty for a scalar.
  DType dtype = DType::kFloat32;
  Role role = Role::kParameter;
  // The rest may differ between workers. An export has it under these names, if any are given.
  std::vector<std::string> export_names = {};
  bool complex = false;  // Its last dimension is of pairs of a real and an imaginary part.
  bool trained = true;   // By this exchange's optimizer.

  // Requires a shape that passes ValidateShape.
  size_t size() const;
};

using Layout = std::vector<TensorSpec>;

absl::Status ValidateShape(std::span<const int64_t> shape);
// Checks shapes, that names are distinct, and that integers are buffers.
absl::Status ValidateLayout(const Layout& layout);
// Names the first field in which `actual` differs from `expected`. Tensors are matched by place,
// and a name that both use must be in the same place.
absl::Status CheckSameLayout(const Layout& expected, const Layout& actual);
// For layouts that have passed that. It passes over the parts of a name that DDP, torch.compile and
// activation checkpointing add.
absl::Status CheckSameNames(const Layout& expected, const Layout& actual);

bool HasIntegersAsFloats(const Layout& layout);

// Refuses a view of another size or type than `spec` gives.
absl::Status CheckFits(const TensorSpec& spec, TensorView view);

uint64_t ElementCount(const Layout& layout);

}  // namespace gradwire
