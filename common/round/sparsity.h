// How much of some tensors fits into a number of bytes.
#pragma once

#include <cstdint>
#include <span>

#include "common/codec/compressed_tensor.h"

namespace gradwire {

// Each tensor sends that share of its entries, and at least one.
struct Sparsity {
  double density = 1;
  ValueCoding coding = ValueCoding::kSign;
};

inline constexpr Sparsity kSparsest = {0x1p-40};

// The records of tensors of these sizes are no longer, wherever their entries lie.
uint64_t MostBytes(std::span<const size_t> sizes, Sparsity sparsity);

// Spends `bytes` on signs up to `most_density`, and then on value bits. It is kSparsest if nothing
// fits. The result is the same on every processor.
Sparsity SparsityWithin(std::span<const size_t> sizes, uint64_t bytes, double most_density);

}  // namespace gradwire
