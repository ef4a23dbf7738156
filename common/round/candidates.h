// Selecting from a tensor whose entries lie elsewhere, on a device or on several shards. Each
// holder lists its largest, and the choice among those has the bits of one made from the whole.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "common/compression/method.h"

namespace gradwire {

// How many entries to ask each holder for at first: a little more than its part of the k that are
// wanted, which is nearly always enough.
size_t FirstAsk(size_t k, size_t holders);

// Whether the k largest entries are sure to be among `listed`, for which each holder was asked for
// at least its `asked` largest. Otherwise each is to be asked for k.
bool HoldLargest(const SparseForm& listed, size_t asked, size_t k,
                 absl::FunctionRef<size_t(uint32_t index)> holder_of);

// What a sparse method sends of a tensor of that size, given at least the entries that it selects.
CompressedTensor SelectAmong(SparseForm listed, size_t size, Compressor compressor,
                             RoundSettings settings);

}  // namespace gradwire
