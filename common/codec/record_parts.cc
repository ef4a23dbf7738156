#include "common/codec/record_parts.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::record {

float AppendLevels(const SparseForm& sparse, std::string& out) {
  float small = std::fabs(sparse.values[0]);
  float large = small;
  if (sparse.coding == ValueCoding::kTwoBit) {
    for (float value : sparse.values) {
      small = std::min(small, std::fabs(value));
      large = std::max(large, std::fabs(value));
    }
  }
  AppendFixed(small, out);
  if (sparse.coding == ValueCoding::kTwoBit) AppendFixed(large, out);
  return small;
}

absl::StatusOr<float> ReadLevel(ByteReader& in) {
  ABSL_ASSIGN_OR_RETURN(const float level, in.Fixed<float>());
  if (!std::isfinite(level)) return Damaged("a magnitude is not finite");
  if (level <= 0) return Damaged("a magnitude is not positive");
  return level;
}

absl::StatusOr<std::array<float, 4>> ReadLevels(ValueCoding coding, ByteReader& in) {
  float small = 0;
  float large = 0;
  if (coding == ValueCoding::kSign || coding == ValueCoding::kTwoBit) {
    ABSL_ASSIGN_OR_RETURN(small, ReadLevel(in));
  }
  if (coding == ValueCoding::kTwoBit) {
    ABSL_ASSIGN_OR_RETURN(large, ReadLevel(in));
  }
  return std::array{small, -small, large, -large};
}

void AppendFloats(std::span<const float> values, ValueCoding coding, std::string& out) {
  if (coding == ValueCoding::kFloat32) {
    out.append(View(values).bytes());
    return;
  }
  Tensor narrow(values.size(), DType::kBFloat16);
  Convert(View(values), narrow.mutable_view());
  out.append(narrow.view().bytes());
}

absl::StatusOr<TensorView> ReadFloats(ValueCoding coding, size_t count, ByteReader& in) {
  const DType dtype = coding == ValueCoding::kFloat64    ? DType::kFloat64
                      : coding == ValueCoding::kBFloat16 ? DType::kBFloat16
                                                         : DType::kFloat32;
  ABSL_ASSIGN_OR_RETURN(const std::string_view bytes, in.Take(count * ByteWidth(dtype)));
  const TensorView values = View(bytes, dtype);
  if (!std::isfinite(Peak(values))) return Damaged("a value is not finite");
  return values;
}

}  // namespace gradwire::record
