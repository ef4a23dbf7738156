// The Stats of a group, which its exchanges and its heartbeat thread add to.
#pragma once

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "proto/traffic.h"
#include "worker/client/stats.h"

namespace gradwire::client {

// Thread-safe.
class Meter {
 public:
  template <typename Change>
  void Update(Change change) {
    const absl::MutexLock lock(mutex_);
    change(stats_);
  }

  void CountMessage(Direction direction, TrafficKind kind, size_t bytes) {
    Update([&](Stats& stats) {
      Traffic& traffic = Side(stats, direction);
      ++traffic.messages;
      (kind == TrafficKind::kRound      ? traffic.round_bytes
       : kind == TrafficKind::kSnapshot ? traffic.snapshot_bytes
                                        : traffic.control_bytes) += bytes;
    });
  }

  void CountPayload(Direction direction, const BitCounts& counts) {
    Update([&](Stats& stats) {
      BitCounts& bits = Side(stats, direction).bits;
      bits.payload_bits += counts.payload_bits;
      bits.dense_bits += counts.dense_bits;
      bits.nominal_bits += counts.nominal_bits;
      bits.entropy_bits += counts.entropy_bits;
    });
  }

  Stats Read() const {
    const absl::ReaderMutexLock lock(mutex_);
    return stats_;
  }

 private:
  static Traffic& Side(Stats& stats, Direction direction) {
    return direction == Direction::kUp ? stats.up : stats.down;
  }

  mutable absl::Mutex mutex_;
  Stats stats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::client
