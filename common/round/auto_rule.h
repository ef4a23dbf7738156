// The constants of the automatic rules, for the worker and the server. docs/auto.md has the rule
// itself, and says how they were found.
#pragma once

#include <bit>
#include <cstdint>

#include "gradwire/compression.h"

namespace gradwire {

Recipe AutoRecipe(Rule rule);

// How fast a worker shares its training.
struct Tempo {
  uint64_t steps = 1;  // In a round.
  // The steps in which it sends as many entries as it trains: steps / density.
  uint64_t cycle_steps = 1;
};

// The shares of the residual and of the push in flight that stay in a worker's model.
struct AnchorShares {
  float residual = 0;
  float push = 0;
};

// What the server multiplies a round's aggregate and its own residual by.
struct OuterFactors {
  float rate = 1;
  float residual_decay = 1;
};

// Below this density, Auto runs fewer rounds instead.
double LeastDensity(Rule rule);
// The largest share of a round's bytes that headers may take.
double MostOverhead(Rule rule);
// Above this density, Auto spends bytes on value bits instead. `elements` is the number that are
// trained, `steps` are those of the round, and `last` says that no step follows.
double MostDensity(Rule rule, uint64_t elements, uint64_t steps, bool last);

AnchorShares AnchorSharesFor(Rule rule, Tempo tempo);
// What a worker multiplies its residual by in a round.
float ResidualDecay(Rule rule, Tempo tempo);
OuterFactors OuterFactorsFor(Rule rule, Tempo tempo, size_t contributors);

// An entry that only decays would end up subnormal, which is slow to compute with.
inline float Decayed(float entry, float decay) {
  const auto bits = std::bit_cast<int32_t>(entry);
  const int32_t kept = (bits & INT32_MAX) < std::bit_cast<int32_t>(0x1p-100F) ? 0 : bits;
  return std::bit_cast<float>(kept) * decay;
}

}  // namespace gradwire
