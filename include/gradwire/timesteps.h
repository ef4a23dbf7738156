// Noise levels for training a diffusion model, spread over the ranks so that every global batch
// covers the schedule.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"

namespace gradwire {

enum class Stratification : uint8_t {
  kOff,
  kWholeBands,  // gcd(ranks / sequence_parallel, count) bands of whole timesteps.
  kAnyRanks,    // A band for each set of partners; neighbouring bands may share a timestep.
};

struct TimestepOptions {
  int64_t count = 1000;
  int64_t start = 0;
  Stratification stratification = Stratification::kOff;
  int sequence_parallel = 1;  // Consecutive ranks that work on the same examples.
  int rank = 0;
  int world_size = 1;
  uint64_t seed = 0;  // The same on all ranks.
};

// In every mode, the ranks together draw each timestep with the same probability.
class TimestepSampler {
 public:
  // A draw is start + z / divisor, for a z that is uniform in [begin, end).
  struct Band {
    int64_t begin;
    int64_t end;
    int64_t divisor;
  };

  static absl::StatusOr<TimestepSampler> Create(const TimestepOptions& options);

  // The draws of training step `step` under the options' seed. Partners get the same ones.
  void Draw(uint64_t step, std::span<int64_t> out) const;
  // Draws that depend on nothing but the band and `seed`, which comes from the caller's generator.
  void DrawFrom(uint64_t seed, std::span<int64_t> out) const;

  const Band& band() const { return band_; }

 private:
  TimestepSampler(const TimestepOptions& options, Band band) : options_(options), band_(band) {}

  TimestepOptions options_;
  Band band_;
};

}  // namespace gradwire
