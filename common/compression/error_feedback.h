// Compression of one tensor over many rounds: what is not sent now is sent later.
#pragma once

#include <bit>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/compression/block_maxima.h"
#include "common/compression/method.h"

namespace gradwire {

// What a round multiplies an update, and the residual that it joins, by.
struct Factors {
  float rate = 1;
  float decay = 1;
};

// An entry that only decays would end up subnormal, which is slow to compute with.
inline float Decayed(float entry, float decay) {
  const auto bits = std::bit_cast<int32_t>(entry);
  const int32_t kept = (bits & INT32_MAX) < std::bit_cast<int32_t>(0x1p-100F) ? 0 : bits;
  return std::bit_cast<float>(kept) * decay;
}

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

  // The next three are for a sparse method. With sparse updates and no decay, their time mostly
  // follows the entries.
  //
  // residual = factors.decay * residual + factors.rate * update
  void Accumulate(const CompressedTensor& update, Factors factors);
  // What the method would send of the residual, which stays as it is.
  CompressedTensor Select(const RoundSettings& round);
  // The k largest entries that Accumulate would leave. The residual stays as it is.
  SparseForm LargestWith(const CompressedTensor& update, Factors factors, size_t k);

  // residual += factor * tensor. With a factor of 1, this takes back what was sent and not counted.
  void Add(const CompressedTensor& tensor, double factor);

  size_t size() const { return size_; }
  // Empty when nothing has been kept.
  std::span<const float> residual() const { return residual_; }
  // Requires no entries, or one for each of the tensor's.
  void set_residual(std::vector<float> residual);

 private:
  Signal SignalFor(size_t k, int threads);

  Compressor compressor_;
  const MethodInfo* method_;
  size_t size_;
  std::vector<float> residual_;
  size_t changes_ = size_;                   // By the last Accumulate.
  std::optional<BlockMaxima> block_maxima_;  // Only for as long as they are up to date.
};

}  // namespace gradwire
