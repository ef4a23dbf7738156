// What one run of the simulation trains, and what may happen to its workers.
#pragma once

#include <algorithm>
#include <vector>

#include "tests/support/simulated_worker.h"

namespace gradwire::simulation {

struct Scenario {
  Program program;
  v1::JobPolicy policy;
  uint64_t ring_bytes = 0;
  std::vector<Fate> fates = {};
  bool faults = true;
  uint64_t generation = 1;

  bool awaits_all() const { return policy.min_workers() == 0 && policy.participation() == 1; }
  bool kills() const { return std::ranges::count(fates, Fate::kKilled) > 0; }
};

inline Scenario DrawScenario(SeededRandom& random) {
  const auto one_in = [&](uint64_t count) { return random.Below(count) == 0; };
  Scenario scenario;
  Program& program = scenario.program;
  // The larger takes several chunks.
  program.spec = {one_in(4) ? ExchangeKind::kReduce : ExchangeKind::kWeights,
                  LayoutOf({one_in(5) ? 2600U : 24U})};
  program.spec.recipe.uplink =
      one_in(4) ? Dense() : Compressor{.method = Method::kDgc, .density = 0.2};
  program.spec.recipe.downlink = one_in(2) ? Dense() : Stc(0.2);
  scenario.ring_bytes = one_in(2) ? 0 : 1 << 20;

  v1::JobPolicy& policy = scenario.policy;
  policy.set_world_size(static_cast<uint32_t>(2 + random.Below(3)));
  policy.set_straggler_seconds(1);
  policy.set_participation(!program.hooked() && one_in(6) ? 0.5 : 1);
  program.training.overlap = !program.hooked() && policy.participation() == 1 && one_in(2);
  // With overlap, a rank that lags pushes once more after the others have finished.
  const bool any_one = program.training.overlap || policy.participation() < 1;
  if (policy.participation() < 1 || one_in(3)) {
    policy.set_min_workers(
        static_cast<uint32_t>(any_one ? 1 : 1 + random.Below(policy.world_size() - 1)));
  }
  program.scaled = scenario.awaits_all() && one_in(3);
  if (!program.hooked() && !program.scaled && one_in(2)) program.training.local_steps = 3;

  scenario.fates = {Fate::kStopped};
  if (one_in(2)) scenario.fates.push_back(Fate::kGoesOn);
  if (one_in(3)) scenario.fates.push_back(Fate::kKilled);
  return scenario;
}

}  // namespace gradwire::simulation
