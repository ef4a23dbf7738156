// What a worker's or the server's compressor remembers about each tensor: its residual and its
// momentum.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/compression/error_feedback.h"
#include "gradwire/tensor.h"

namespace gradwire {

struct CompressorState {
  // All zero, and holding no memory yet.
  CompressorState(const Layout& layout, const Compressor& compressor);

  // The residual and the momentum of each tensor in turn, as float32; empty where there is none.
  std::vector<std::string_view> Parts() const;
  // The reverse. An error changes nothing.
  absl::Status Restore(std::span<const std::string_view> parts);

  // Zeroes a tensor's residual and momentum.
  void Clear(size_t tensor);
  // Zeroes the entries at which a tensor's weights differ between `before` and `after`.
  void ClearWhereChanged(size_t tensor, TensorView before, TensorView after);

  std::vector<ErrorFeedback> feedback;
  std::vector<std::vector<float>> momentum;
};

// The indices at which two tensors of one size and type have other bits.
std::vector<uint32_t> ChangedEntries(TensorView before, TensorView after);

}  // namespace gradwire
