#pragma once

#include <chrono>
#include <functional>

#include "absl/time/time.h"

namespace gradwire {

// A time for measuring intervals. Unlike absl::Now(), it does not jump when the clock is set.
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

// SteadyNow, or the time of a simulation.
using Clock = std::function<absl::Time()>;

inline double SecondsSince(absl::Time start) { return absl::ToDoubleSeconds(SteadyNow() - start); }

}  // namespace gradwire
