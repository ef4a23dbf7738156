// The payloads that ranks are sending to an exchange. Each outlives its stream, so that the next
// goes on where it broke off.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/rpc/incoming_transfer.h"
#include "server/config/limits.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

// Not thread-safe.
class Uploads {
 public:
  // The arguments outlive it.
  Uploads(size_t world_size, uint64_t max_payload_bytes, const Limits& limits, MemoryBudget& memory)
      : max_payload_bytes_(max_payload_bytes),
        limits_(limits),
        memory_(memory),
        uploads_(world_size) {}

  void Grow(size_t world_size) { uploads_.resize(world_size); }

  const IncomingTransfer<v1::RunRequest>& of(uint32_t rank) const {
    return uploads_[rank].transfer;
  }

  // Checks a payload's length and reserves its memory before taking any of it.
  absl::StatusOr<std::optional<Whole<v1::RunRequest>>> Add(uint32_t rank, v1::RunRequest chunk);
  // The rank's stream has ended, and its payload is kept.
  void Interrupt(uint32_t rank) { uploads_[rank].transfer.Interrupt(); }
  void Forget(uint32_t rank);

 private:
  struct Upload {
    IncomingTransfer<v1::RunRequest> transfer;
    MemoryBudget::Reservation memory;
  };

  const uint64_t max_payload_bytes_;
  const Limits& limits_;
  MemoryBudget& memory_;
  std::vector<Upload> uploads_;
};

}  // namespace gradwire::server
