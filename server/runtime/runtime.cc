#include "server/runtime/runtime.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "common/base/clock.h"
#include "server/runtime/hosted_part.h"

namespace gradwire::server {

bool Runtime::EvictOne(const MemoryBudget& budget) {
  struct Candidate {
    bool attended;
    absl::Time last_used;
    std::shared_ptr<HostedPart> part;
  };
  const absl::Time now = SteadyNow();
  std::vector<Candidate> candidates;
  for (const auto& job : jobs.All()) {
    const bool attended = !job->LiveRanks(now).empty();
    for (const auto& part : job->Parts()) {
      auto hosted = std::dynamic_pointer_cast<HostedPart>(part);
      if (!hosted || !hosted->HoldsMemoryOf(budget)) continue;
      // A worker whose link has dropped needs a while to come back.
      if (attended && now - hosted->last_used() < lease) continue;
      candidates.push_back({attended, hosted->last_used(), std::move(hosted)});
    }
  }
  std::ranges::sort(candidates, {},
                    [](const Candidate& c) { return std::tuple(c.attended, c.last_used); });
  return std::ranges::any_of(candidates,
                             [](const Candidate& c) { return c.part->TryEvict(c.attended); });
}

}  // namespace gradwire::server
