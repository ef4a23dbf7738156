// The published weights on a Device. Their checksums are kept here, so that a sparse result moves
// only its own entries to and from the host.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/round/weight_blocks.h"
#include "common/round/weights.h"
#include "worker/client/exchange/device_vectors.h"

namespace gradwire::client {

// The calls are ModelStore's and Weights', which have their contracts. Not thread-safe.
class DeviceWeights {
 public:
  // The arguments outlive it.
  DeviceWeights(const Layout& layout, DeviceVectors& vectors)
      : layout_(layout), vectors_(vectors) {}

  bool present() const { return present_; }
  // Says that the device has been given other weights, or has none.
  void Reset(bool present);
  void Put(size_t tensor, TensorView values);
  absl::Status Replace(std::string_view snapshot);
  void Apply(std::span<const CompressedTensor> result);

  uint32_t Checksum();
  uint32_t BaseChecksum();
  std::string Encode();
  void AppendBytes(std::span<const WeightBlocks::Stretch> stretches, std::string& out);

  absl::StatusOr<Weights> Copy();

 private:
  Tensor ReadAndHash(size_t tensor);

  const Layout& layout_;
  DeviceVectors& vectors_;
  bool present_ = false;
  std::optional<uint32_t> checksum_;
  std::vector<std::optional<uint32_t>> hashes_;
};

}  // namespace gradwire::client
