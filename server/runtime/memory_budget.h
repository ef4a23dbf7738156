// Keeps the memory that clients can make the server hold under one limit.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "common/base/errors.h"

namespace gradwire::server {

// Thread-safe. Must outlive its reservations.
class MemoryBudget {
  struct Release {
    uint64_t bytes;
    void operator()(MemoryBudget* budget) const { budget->used_bytes_ -= bytes; }
  };

 public:
  // Gives its bytes back when destroyed.
  using Reservation = std::unique_ptr<MemoryBudget, Release>;

  explicit MemoryBudget(uint64_t limit_bytes, const char* flag = "--max-buffered-bytes")
      : limit_bytes_(limit_bytes), flag_(flag) {}

  absl::StatusOr<Reservation> Reserve(uint64_t bytes) {
    uint64_t used = used_bytes_;
    do {
      if (bytes > limit_bytes_ - used) {
        return OverLimit("the server needs ", bytes, " bytes for this and already holds ", used,
                         "; its ", flag_, " is ", limit_bytes_);
      }
    } while (!used_bytes_.compare_exchange_weak(used, used + bytes));
    return Reservation(this, {bytes});
  }

  uint64_t used_bytes() const { return used_bytes_; }

 private:
  const uint64_t limit_bytes_;
  const char* const flag_;
  std::atomic<uint64_t> used_bytes_ = 0;
};

}  // namespace gradwire::server
