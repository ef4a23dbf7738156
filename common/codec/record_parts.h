// The parts of a record that hold values, which are the same however its positions are coded.
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/codec/compressed_tensor.h"

namespace gradwire::record {

// Appends the one or two magnitudes of a form of signs or 2-bit values, and returns the smaller.
float AppendLevels(const SparseForm& sparse, std::string& out);

inline uint8_t CodeOf(float value, float small) {
  return static_cast<uint8_t>(static_cast<int>(value < 0) |
                              static_cast<int>(std::fabs(value) > small) << 1);
}

absl::StatusOr<float> ReadLevel(ByteReader& in);
// The value of each code. It reads nothing for a coding without levels.
absl::StatusOr<std::array<float, 4>> ReadLevels(ValueCoding coding, ByteReader& in);

void AppendFloats(std::span<const float> values, ValueCoding coding, std::string& out);
// Refuses values that are not finite.
absl::StatusOr<TensorView> ReadFloats(ValueCoding coding, size_t count, ByteReader& in);

}  // namespace gradwire::record
