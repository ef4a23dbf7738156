#include "server/exchange/load_vote.h"

#include <algorithm>
#include <set>

namespace gradwire::server {

void CountLoadVotes(std::span<const LoadVoter> voters, v1::Result& result) {
  // Ranks that count their own steps need not load at quite the same one.
  constexpr uint64_t kSlackSteps = 256;
  std::set<uint32_t> loaded;
  uint64_t first_load = UINT64_MAX;  // Of a rank that still trains.
  for (const auto& [push, steps] : voters) {
    loaded.insert(push->loaded().begin(), push->loaded().end());
    if (!push->loaded().empty() && !push->last())
      first_load = std::min(first_load, steps - std::min(steps, push->steps_since_load()));
  }
  if (loaded.empty()) return;
  bool all = true;
  for (const auto& [push, steps] : voters) {
    if (!push->loaded().empty()) continue;
    all = false;
    const bool passed =
        first_load != UINT64_MAX && (!push->has_pace() || steps > first_load + kSlackSteps);
    if (push->last() || passed) result.set_load_declined(true);
  }
  if (all) result.mutable_loaded()->Assign(loaded.begin(), loaded.end());
}

}  // namespace gradwire::server
