// When values that users have loaded into their models become the job's weights. Each rank says so
// in its pushes, and keeps those values to itself until all have. One rank alone therefore cannot
// pass the guard that way.
#pragma once

#include <cstdint>
#include <span>

#include "gradwire/v1/exchange.pb.h"

namespace gradwire::server {

struct LoadVoter {
  const v1::Push* push;
  uint64_t steps;  // All that its rank has taken, under an automatic rule.
};

// Sets the result's `loaded` or `load_declined`, or neither while some rank may still come to the
// step at which the others have loaded.
void CountLoadVotes(std::span<const LoadVoter> voters, v1::Result& result);

}  // namespace gradwire::server
