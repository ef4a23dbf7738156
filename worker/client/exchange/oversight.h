// Tells a worker's user when its pushes keep coming too late, or the guard steps in, so that it
// does not train for nothing unawares.
#pragma once

#include <cstdint>

#include "absl/time/time.h"
#include "worker/client/exchange/transport.h"

namespace gradwire::client {

// Not thread-safe.
class Oversight {
 public:
  // The references outlive it.
  Oversight(const Transport& transport, const Recipe& recipe, uint32_t rank, absl::Duration timeout)
      : transport_(transport), recipe_(recipe), rank_(rank), timeout_(timeout) {}

  // Call when a push has been answered and the worker has caught up with `version`, after it
  // `waited`. It is an error if, for longer than the timeout, the link alone has taken longer than
  // a round lasts.
  absl::Status WatchForMisses(const RoundOutcome& outcome, uint64_t version, absl::Duration waited);
  void WatchGuard(const RoundOutcome& outcome);
  void NoteRollback(uint64_t version);

 private:
  struct Misses {
    int in_a_row = 0;
    uint64_t last_version = 0;
    absl::Time last_time;
    int on_slow_link = 0;
    absl::Time slow_link_since;
    absl::Time next_warning = absl::InfinitePast();
  };

  const Transport& transport_;
  const Recipe& recipe_;
  const uint32_t rank_;
  const absl::Duration timeout_;
  Misses misses_;
  uint64_t clipped_pushes_ = 0;
  bool set_aside_ = false;
};

}  // namespace gradwire::client
