// The records of payload format 2 that hold their entries in context coding.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/codec/compressed_tensor.h"

namespace gradwire::context {

// `golomb_tag` is that of the tensor's record in format 1, to whose form this one decodes. Appends
// nothing for a tensor that is dense there, or has too few entries to learn from.
void AppendRecord(const CompressedTensor& tensor, const TensorSpec& spec, uint8_t golomb_tag,
                  std::string& out);

// Requires a tag from record::kFirstContextTag.
absl::StatusOr<CompressedTensor> ReadRecord(uint8_t tag, const TensorSpec& spec, ByteReader& in);

}  // namespace gradwire::context
