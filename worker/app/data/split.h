// How workers that hold the same examples divide them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwire::app {

struct Split {
  enum Kind : uint8_t {
    kIid,        // Equal random parts.
    kByClass,    // Equal parts of the examples sorted by label.
    kNone,       // All of it.
    kDirichlet,  // Each class in shares drawn from a Dirichlet distribution of that `parameter`.
    kClasses,    // That many classes each.
  };

  Kind kind = kNone;
  double parameter = 0;

  bool has_equal_parts() const { return kind <= kNone; }
};

absl::StatusOr<Split> ParseSplit(std::string_view text);

// The places of that part's examples. Workers that share a seed get parts that cover the set
// without overlap.
absl::StatusOr<std::vector<uint32_t>> ExamplesOfPart(std::span<const int64_t> labels, Split split,
                                                     int part, int parts, uint64_t seed);

}  // namespace gradwire::app
