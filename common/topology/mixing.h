// The arithmetic of a neighbour average, exact or compressed.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/tensor.h"
#include "gradwire/compression.h"
#include "gradwire/tensor.h"
#include "gradwire/topology.h"

namespace gradwire::topology {

// Refuses weights that are not finite, and ranks that are out of range, repeated or `rank` itself.
absl::Status CheckMixing(const Mixing& mixing, int rank, int world_size);

// values = self_weight * values + the weighted sum of `received`, which has one view of the same
// size for each source. It is computed as a move from `values`, in their type or float32 if that is
// wider, so ranks that agree keep their bits.
//
// Returns the Euclidean length of the move.
double Mix(const Mixing& mixing, std::span<const TensorView> received, MutableTensorView values);

// Compressed mixing after CHOCO-SGD (Koloskova et al., arXiv 1902.00340). Each rank has a public
// replica of its values, of which its out-neighbours keep copies. It sends the compressed
// difference between its values and the replica, which all add to their copy. Not thread-safe.
class Replicas {
 public:
  // `start` is the same on all ranks, and is every replica's first value. `rate` is in (0, 1];
  // without one, each step takes one that suits its density.
  static absl::StatusOr<Replicas> Create(TensorView start, const Compressor& compressor,
                                         std::optional<double> rate, Mixing mixing);

  const Mixing& mixing() const { return mixing_; }
  const TensorSpec& spec() const { return layout_[0]; }
  // Differs between ranks with another start, method, density or rate.
  uint32_t checksum() const { return checksum_; }

  // The payload for the out-neighbours. Changes nothing.
  absl::StatusOr<std::string> Encode(TensorView values) const;

  // Takes this rank's payload and one from each source into the replicas, and then moves `values`
  // by rate * the weighted sum of (a source's replica - its own). An error changes nothing.
  //
  // Returns the length of that sum.
  absl::StatusOr<double> Absorb(std::string_view sent, std::span<const std::string_view> received,
                                MutableTensorView values);

 private:
  Replicas() = default;

  Layout layout_;
  Compressor compressor_;
  std::optional<double> rate_;
  Mixing mixing_;
  uint32_t checksum_ = 0;
  uint64_t steps_ = 0;
  std::vector<Tensor> replicas_;  // This rank's, and then each source's.
  // What rounding has kept from values of 16 bits, for which a move at a low rate is too small.
  std::vector<float> unrounded_;
};

}  // namespace gradwire::topology
