// What a worker has sent, received and waited for. The server's metrics count the same things.
#pragma once

#include <cstdint>

namespace gradwire {

struct BitCounts {
  uint64_t payload_bits = 0;
  uint64_t dense_bits = 0;  // The tensors that took part in the rounds, as float32.
  uint64_t nominal_bits = 0;
  double entropy_bits = 0;
};

struct Traffic {
  // Serialized messages, retries included.
  uint64_t round_bytes = 0;
  uint64_t snapshot_bytes = 0;
  uint64_t control_bytes = 0;
  uint64_t replay_bytes = 0;
  uint64_t routing_bytes = 0;
  uint64_t neighbor_bytes = 0;  // To and from other workers directly,
  uint64_t relay_bytes = 0;     // and through the server.
  uint64_t messages = 0;
  BitCounts bits;  // Of the round messages.
};

struct Stats {
  Traffic up;
  Traffic down;
  // The part of `down` that brought this worker up to date after rounds without it.
  uint64_t catch_up_bytes = 0;
  uint64_t rounds = 0;          // That this worker pushed to.
  uint64_t missed_rounds = 0;   // Of those, the ones that closed without its push,
  uint64_t skipped_rounds = 0;  // and the ones that were skipped.
  uint64_t reconnects = 0;
  uint64_t neighbor_averages = 0;
  uint64_t neighbor_dense_bytes = 0;  // What it sent in those, as float32.
  double compute_seconds = 0;         // Between one call into gradwire and the next.
  double codec_seconds = 0;           // Compressing, decoding and applying.
  double wait_seconds = 0;            // For the network, the server and the other workers.
  uint64_t clipped_pushes = 0;        // That were over the guard's limit.
  uint64_t rollbacks = 0;             // That this worker has followed.
};

}  // namespace gradwire
