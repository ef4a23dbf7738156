// The worker's half of a round's mathematics: from a model's updates to compressed tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/round/compressor_state.h"
#include "gradwire/tensor.h"

namespace gradwire {

struct TensorUpdate {
  std::optional<Update> update;  // Empty for "no gradient", which leaves the tensor's state alone.
  // The learning rate already in the update. signsgd steps by it, and clipping divides it out.
  double rate = 1;
};

absl::Status CheckRate(double rate);
// Puts the tensor's name before an error.
absl::Status InTensor(const TensorSpec& tensor, const absl::Status& status);
// What a worker's updates are multiplied by, given the squared norm of all with their rates divided
// out. Requires a compressor with a clip_norm.
double ClipFactor(const Compressor& compressor, int world_size, double squared_norm);

// Refuses a buffer that cannot be sent.
absl::Status CheckBuffer(TensorView values);
// A buffer travels as a replacement, so that a late change cannot carry a variance below zero. Most
// buffers never change from the `published` values, and then cost one byte.
CompressedTensor CompressBuffer(TensorView values, TensorView published);

// Clipping, momentum correction, error feedback, momentum masking and warm-up. Not thread-safe.
class Uplink {
 public:
  // Requires a valid compressor and layout. Updates are refused above `max_magnitude`.
  Uplink(Layout layout, const Compressor& compressor, int world_size, double max_magnitude);

  // Compresses one update a tensor for round `round`. An error changes nothing. A sparse
  // compressor rewinds every update; see Update::Rewind.
  // `sink` gets each tensor in turn, and may have got some before an error.
  absl::Status Compress(std::span<const TensorUpdate> updates, uint64_t round, uint64_t seed,
                        int threads, absl::FunctionRef<void(const CompressedTensor&)> sink);

  // Returns to the residuals what a payload held, when its round went on without it.
  void TakeBack(std::span<const CompressedTensor> sent);

  CompressorState& state() { return state_; }
  const CompressorState& state() const { return state_; }

 private:
  absl::Status Check(std::span<const TensorUpdate> updates, int threads) const;
  // Whether the tensor is checked as it is compressed, which changes no state.
  bool ChecksItself(size_t tensor) const;
  double ClipFactorOf(std::span<const TensorUpdate> updates) const;
  CompressedTensor CompressParameter(size_t tensor, Update update, const RoundSettings& round);

  Layout layout_;
  Compressor compressor_;
  int world_size_;
  double max_magnitude_;
  CompressorState state_;
};

}  // namespace gradwire
