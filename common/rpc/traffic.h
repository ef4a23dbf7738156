// How messages are classed when counted, the same at both ends.
#pragma once

#include <cstdint>

#include "gradwire/v1/exchange.pb.h"

namespace gradwire {

enum class Direction : uint8_t { kUp, kDown };
enum class TrafficKind : uint8_t {
  kRound,
  kSnapshot,
  kControl,
  kReplay,
  kRouting,
  kNeighbor,  // From worker to worker.
  kRelay,     // The same through the server.
};
inline constexpr size_t kTrafficKinds = 7;

inline TrafficKind KindOf(const v1::RunRequest& head) {
  if (head.has_push()) return TrafficKind::kRound;
  return head.has_first_weights() ? TrafficKind::kSnapshot : TrafficKind::kControl;
}

inline TrafficKind KindOf(const v1::RunResponse& head) {
  if (head.has_result()) return TrafficKind::kRound;
  return head.has_snapshot() ? TrafficKind::kSnapshot : TrafficKind::kControl;
}

}  // namespace gradwire
