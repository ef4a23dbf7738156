// Which of its site's examples a worker trains on, given what the other ranks hold.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "gradwire/runs.h"
#include "worker/app/data/data_part.h"

namespace gradwire::app {

struct Portion {
  // As DataPart takes them.
  Split split = {};
  int part = 0;
  int parts = 1;
  // The examples that this worker stands for. Ranks that hold the same ones have equal shares.
  uint64_t examples = 1;
  double site_share = 1;  // Of all the run's examples, the share that this site holds.
};

// For SiteData::division.
uint64_t DivisionOf(Split split, uint64_t seed);

// Ranks that held the same examples at the census divide them, and are refused unless they would do
// so alike. Any other worker takes all of its own. In a run without a census, all ranks divide. The
// first of a site's sums is its number of examples.
absl::StatusOr<Portion> PortionOf(const SiteData& own, Split split, int rank, int world_size,
                                  const std::optional<Census>& census);

}  // namespace gradwire::app
