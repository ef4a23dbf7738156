// What one server accepts. Each limit is checked before anything is allocated.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/base/errors.h"
#include "gradwire/tensor.h"

namespace gradwire::server {

// How long the server keeps a transfer for a client that has no stream.
inline constexpr absl::Duration kTransferRetention = absl::Minutes(10);

struct Limits {
  size_t max_jobs = 1024;
  size_t max_workers = 4096;                        // In a job.
  size_t max_exchanges = 256;                       // In a job.
  size_t max_tensors = 32768;                       // In an exchange.
  uint64_t max_elements = uint64_t{1} << 32;        // In an exchange.
  uint64_t max_buffered_bytes = uint64_t{1} << 34;  // Exchanges' state and the pushes in hand.
  uint64_t max_ring_bytes = 16 << 20;               // Recent results, in an exchange.
  size_t max_streams = 65536;
  size_t max_tables = 256;                        // In a job.
  uint64_t max_replay_bytes = uint64_t{1} << 33;  // The items of all tables.
  uint64_t max_item_bytes = uint64_t{1} << 28;
  uint64_t max_batch_bytes = uint64_t{1} << 31;   // Appended or sampled in one call.
  uint64_t max_logits = uint64_t{1} << 26;        // In one call to RoutingService.
  uint64_t max_memory_bytes = uint64_t{1} << 34;  // The buffered and the replay bytes together.

  // An exchange's earlier checkpoints: the rounds from one to the next, and their bytes on disk.
  uint64_t history_rounds = 100;
  std::optional<uint64_t> max_history_bytes = std::nullopt;

  uint64_t HistoryBytes(uint64_t weights_bytes) const {
    return max_history_bytes.value_or(std::max(8 * weights_bytes, uint64_t{64} << 20));
  }

  absl::Status Check(const Layout& layout, size_t shards = 1) const {
    return Check(layout.size(), (ElementCount(layout) + shards - 1) / shards);
  }

  absl::Status Check(size_t tensors, uint64_t elements) const {
    if (tensors > max_tensors) {
      return OverLimit(tensors, " tensors are over the server's --max-tensors of ", max_tensors);
    }
    if (elements > max_elements) {
      return OverLimit(elements, " elements are over the server's --max-elements of ",
                       max_elements);
    }
    return absl::OkStatus();
  }
};

}  // namespace gradwire::server
