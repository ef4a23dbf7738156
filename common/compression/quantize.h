// Rounding the values of a sparse tensor to few bits.
#pragma once

#include "common/codec/compressed_tensor.h"

namespace gradwire {

// Gives `entries` that coding, and rounds their values to what it can represent. No magnitude of up
// to `limit` comes out above it.
void Quantize(SparseForm& entries, ValueCoding coding, float limit);

}  // namespace gradwire
