// What tensors would cost by other measures than the bytes that travel.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/codec/compressed_tensor.h"
#include "gradwire/compression.h"
#include "gradwire/stats.h"
#include "gradwire/tensor.h"

namespace gradwire {

std::vector<uint32_t> NonzeroIndices(const CompressedTensor& tensor);

// The count that the literature reports for a tensor compressed by `method`. 0 if it is absent.
uint64_t NominalBits(const CompressedTensor& tensor, Method method);

// The expected nominal count of stc for `count` of `size` entries placed at random.
double EstimatedStcBits(size_t count, size_t size);

// log2 C(size, entries sent), plus the bits of their signs or values.
double ListingBits(size_t count, size_t size, size_t bits_per_value);
double EntropyBits(const CompressedTensor& tensor);

// The counts of a payload of `payload_bytes` that decoded to `tensors`; no tensors for a skipped
// round. Buffers count as uncompressed.
BitCounts CountBits(std::span<const CompressedTensor> tensors, const Layout& layout, Method method,
                    size_t payload_bytes);

}  // namespace gradwire
