// Finding the entries of largest magnitude, in the same pass that adds an update to its residual.
#pragma once

#include <cstdint>
#include <span>

#include "common/codec/compressed_tensor.h"
#include "common/compression/update.h"

namespace gradwire {

class BlockMaxima;

// What a compressor works on: residual + update. Either may be missing, and then counts as zero.
struct Signal {
  size_t size = 0;
  const Update* update = nullptr;
  std::span<float> residual = {};
  int threads = 1;  // No result depends on it.
  // If set, signsgd leaves here the kernels::PeakBits of the update.
  uint32_t* peak_bits = nullptr;
  // Of the residual, if there is no update. No result depends on them.
  const BlockMaxima* block_maxima = nullptr;
};

// ceil(size * density), where a product within rounding of an integer counts as that integer.
size_t EntriesToKeep(size_t size, double density);

// The EntriesToKeep largest magnitudes of a finite signal. Ties go to the lowest index and zeros
// are never taken. If there is a residual, leaves residual + update in it and rewinds the update.
//
// With `sample_fraction` below 1, only entries that reach a threshold estimated from a sample are
// taken, so there may be fewer. At 1 the result is exact and does not depend on `seed`.
SparseForm SelectLargest(const Signal& signal, double density, double sample_fraction,
                         uint64_t seed);

// The same for exactly the k largest.
SparseForm SelectExactly(const Signal& signal, size_t k, uint64_t seed);

}  // namespace gradwire
