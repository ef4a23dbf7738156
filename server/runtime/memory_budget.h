// Keeps the memory that clients can make the server hold under one limit.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"

namespace gradwire::server {

// Thread-safe. Must outlive its reservations.
class MemoryBudget {
  struct Release {
    uint64_t bytes;
    void operator()(MemoryBudget* budget) const { budget->Give(bytes); }
  };

 public:
  // Gives its bytes back when destroyed.
  using Reservation = std::unique_ptr<MemoryBudget, Release>;
  enum class Reclaimed : uint8_t { kNothing, kNothingYet, kSome };
  // Frees something that is reserved from the given budget, if it can.
  using Reclaim = std::function<Reclaimed(const MemoryBudget&)>;

  // The whole budget.
  explicit MemoryBudget(uint64_t limit_bytes, Reclaim reclaim = nullptr)
      : limit_bytes_(limit_bytes), reclaim_(std::move(reclaim)) {}
  // A part of `whole` with a limit of its own, which `flag` sets.
  MemoryBudget(MemoryBudget& whole, uint64_t limit_bytes, const char* flag)
      : limit_bytes_(limit_bytes), flag_(flag), whole_(&whole), reclaim_(whole.reclaim_) {}

  // Blocks only if it has to reclaim memory. A refusal is kUnavailable if memory is about to be
  // free.
  absl::StatusOr<Reservation> Reserve(uint64_t bytes);

  // Both are of one budget, or null.
  static void Merge(Reservation part, Reservation& whole);
  // Gives back what it has beyond `bytes`.
  static void Shrink(Reservation& reservation, uint64_t bytes);

  uint64_t used_bytes() const { return used_bytes_; }
  bool IsWithin(const MemoryBudget& other) const { return this == &other || whole_ == &other; }

 private:
  absl::Status Take(uint64_t bytes);
  absl::Status Refusal(uint64_t bytes) const;
  void Give(uint64_t bytes);

  const uint64_t limit_bytes_;
  const char* const flag_ = "--max-memory-bytes";
  MemoryBudget* const whole_ = nullptr;
  const Reclaim reclaim_;
  std::atomic<uint64_t> used_bytes_ = 0;
};

}  // namespace gradwire::server
