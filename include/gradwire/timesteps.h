// Noise levels for training a diffusion model, spread over the ranks so that every global batch
// covers the schedule.
#pragma once

#include <cstdint>
#include <optional>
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
  // By default, those of the Group that this process has open, or else those that Group::Connect
  // would find in the environment, or else those of a process that is alone.
  std::optional<int> rank = std::nullopt;
  std::optional<int> world_size = std::nullopt;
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

  // The draws of training step `step` under the options' seed. Only partners get the same ones.
  void Draw(uint64_t step, std::span<int64_t> out) const;
  // The same for a `seed` that comes from the caller's generator.
  void DrawFrom(uint64_t seed, std::span<int64_t> out) const;

  // A sampler that was made without a rank, and before any group, looks for one at each draw. This
  // is the sampler that would draw now.
  absl::StatusOr<TimestepSampler> Placed() const;
  // For one of several processes that share a rank, numbered from 0. It has draws of its own.
  TimestepSampler WithinSite(int process) const;

  const Band& band() const { return band_; }

 private:
  explicit TimestepSampler(const TimestepOptions& options) : options_(options) {}

  absl::Status FindPlace();
  TimestepSampler PlacedIfPossible() const;
  // Differs between any two processes that are not partners.
  uint64_t Stream() const;
  void Fill(uint64_t seed, std::span<int64_t> out) const;

  TimestepOptions options_;
  int rank_ = 0;
  int process_ = 0;
  bool settled_ = false;  // The place was given, or is a group's.
  Band band_ = {};
};

}  // namespace gradwire
