// One tensor's update, read in place from the caller's memory.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "gradwire/tensor.h"

namespace gradwire {

// Updates that enter a residual or momentum may not exceed this magnitude. Rounding then stops
// those sums from growing long before they could overflow, so they never need checking.
inline constexpr double kMaxUpdateMagnitude = 0x1p64;

// scale * (values - base), where `base` is first rounded to the type of `values`. With a model's
// weights as `values` and the published weights as `base`, that is the change made by training.
struct Update {
  TensorView values;
  std::optional<TensorView> base = std::nullopt;
  double scale = 1;
  // No magnitude in `base` is larger. With it, Check seldom has to read `base`.
  double base_bound = INFINITY;
  // The memory of `values`, if they may be rewound to `base` once they have been read.
  std::optional<MutableTensorView> writable = std::nullopt;

  size_t size() const { return values.size; }

  Update Slice(size_t begin, size_t count) const {
    return {values.Slice(begin, count), base ? std::optional(base->Slice(begin, count)) : base,
            scale};
  }

  // The entries from `begin`, as many as `scratch` holds and at most kBlockSize. They are either
  // written to `scratch` or, when no conversion is needed, read where they are.
  std::span<const float> Read(size_t begin, std::span<float> scratch) const;

  // All entries, if they are an array of floats as they are. Otherwise none.
  std::span<const float> Plain() const;

  // As kernels::AddAndCollect, with the entries from `begin`, and rewinds them. It takes up to
  // kBlockSize.
  size_t AddAndCollect(size_t begin, std::span<float> sum, uint32_t threshold,
                       uint32_t* indices) const;

  // Overwrites these of the `writable` values with `base`, which costs little while both are
  // cached.
  void Rewind(size_t begin, size_t count) const;

  // Every entry, into a float32 or float64 tensor.
  void CopyTo(MutableTensorView out) const;

  // sums[i] += the entry at indices[i].
  void Gather(std::span<const uint32_t> indices, std::span<float> sums) const;

  double SquaredNorm() const;

  // Refuses an entry that is not finite or whose magnitude is over `limit`.
  absl::Status Check(double limit, int threads = 1) const;
};

// Update::Check, given the largest magnitude.
absl::Status CheckPeak(double peak, double limit);

}  // namespace gradwire
