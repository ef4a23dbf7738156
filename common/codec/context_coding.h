// The entries of a sparse tensor in fewer bits than independent positions and signs would take.
// Time and memory follow the entries. docs/context-coding.md is the specification.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwire::context {

// A stream is padded to one byte for this many entries, which bounds what a few bytes can decode
// to.
inline constexpr size_t kMostEntriesInByte = 32;

// A tensor as a matrix: its first dimension, and all the others.
struct Matrix {
  uint32_t rows = 1;
  uint32_t columns = 1;
};

Matrix MatrixOf(std::span<const int64_t> shape);

struct Entries {
  std::vector<uint32_t> indices;
  std::vector<uint8_t> codes;  // Bit 0 is the sign, and bit 1 marks the larger of two magnitudes.
};

struct Settings {
  Matrix matrix;
  size_t code_bits = 0;  // 0, 1 or 2.
  size_t prior = 0;      // Below 8.
};

// The prior that fits the share of columns that these ascending indices never hit.
size_t ChoosePrior(std::span<const uint32_t> indices, Matrix matrix);

// Requires at least one index, and a prior from ChoosePrior.
void AppendEntries(std::span<const uint32_t> indices, std::span<const uint8_t> codes,
                   const Settings& settings, std::string& out);

// The stream lies at the front of `bytes`, which is moved past it.
absl::StatusOr<Entries> ReadEntries(uint64_t count, const Settings& settings,
                                    std::string_view& bytes);

}  // namespace gradwire::context
