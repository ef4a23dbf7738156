// One tensor as self-describing bytes, for users to store or send by their own means.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/codec/compressed_tensor.h"
#include "gradwire/compression.h"
#include "gradwire/tensor.h"

namespace gradwire {

// Compresses `values` once: no residual, momentum or warm-up.
absl::StatusOr<CompressedTensor> CompressOnce(TensorView values, const Compressor& compressor);

// Writes into the memory that `allocate` gives for that many bytes. Requires a valid shape that
// matches the tensor's size.
void EncodeTensor(const CompressedTensor& tensor, std::span<const int64_t> shape, DType dtype,
                  Coding coding, absl::FunctionRef<char*(size_t)> allocate);

struct DecodedTensor {
  TensorSpec spec;
  CompressedTensor tensor;  // May point into the bytes.
};

// Allocates in proportion to the bytes; the caller decides whether to Expand `spec.size()` entries.
absl::StatusOr<DecodedTensor> DecodeTensor(std::string_view bytes);

}  // namespace gradwire
