// The names, shapes and types of the tensors in an exchange.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/tensor/view.h"

namespace gradwire {

inline constexpr size_t kMaxTensorElements = size_t{1} << 31;
inline constexpr size_t kMaxDimensions = 16;
inline constexpr size_t kMaxTensorNameBytes = 256;

enum class Role : uint8_t {
  kParameter,
  kBuffer,  // Averaged without loss, whatever the compressor.
};

struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;  // Empty for a scalar.
  DType dtype = DType::kFloat32;
  Role role = Role::kParameter;

  // Requires a shape that passes ValidateShape.
  size_t size() const;
};

using Layout = std::vector<TensorSpec>;

absl::Status ValidateShape(std::span<const int64_t> shape);
// Checks shapes, that names are distinct, and that integers are buffers.
absl::Status ValidateLayout(const Layout& layout);
// Names the first field in which `actual` differs from `expected`. Tensors are matched by place, so
// programs may name them differently, but a name that both use must be in the same place.
absl::Status CheckSameLayout(const Layout& expected, const Layout& actual);

// Refuses a view of another size or type than `spec` gives.
absl::Status CheckFits(const TensorSpec& spec, TensorView view);

uint64_t ElementCount(const Layout& layout);

}  // namespace gradwire
