// Compression of one tensor over many rounds: what is not sent now is sent later.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/compression/block_maxima.h"
#include "common/compression/method.h"

namespace gradwire {

// Not thread-safe. The residual is float32, and takes no memory until something is left in it.
class ErrorFeedback {
 public:
  // Requires a valid compressor.
  ErrorFeedback(const Compressor& compressor, size_t size);

  // residual += update; sent = compress(residual); residual -= sent. signsgd keeps no residual.
  // Refuses, changing nothing, an update of another size or one that fails Update::Check. The
  // result may point into the update.
  absl::StatusOr<CompressedTensor> Compress(const Update& update, const RoundSettings& round);

  // The same for an update that the caller has checked. A sparse method rewinds it.
  CompressedTensor CompressChecked(const Update& update, const RoundSettings& round);
  // For a sparse method only. With a sparse update, its time mostly follows the entries.
  CompressedTensor CompressChecked(const CompressedTensor& update, const RoundSettings& round);
  // For a sparse method only: the same with no update.
  CompressedTensor CompressResidual(const RoundSettings& round);

  // For a sparse method only: the k largest entries of residual + update. It leaves the residual as
  // it was.
  SparseForm LargestWith(const CompressedTensor& update, size_t k);

  // residual += factor * tensor. With a factor of 1, this takes back what was sent and not counted.
  void Add(const CompressedTensor& tensor, double factor);

  size_t size() const { return size_; }
  // Empty when nothing has been kept.
  std::span<const float> residual() const { return residual_; }
  // Has an entry for each of the tensor's, which the caller may change until the next call.
  std::span<float> mutable_residual();
  // Requires no entries, or one for each of the tensor's.
  void set_residual(std::vector<float> residual);

 private:
  Compressor compressor_;
  const MethodInfo* method_;
  size_t size_;
  std::vector<float> residual_;
  std::optional<BlockMaxima> block_maxima_;  // Only for as long as they are up to date.
};

}  // namespace gradwire
