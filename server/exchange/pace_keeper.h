// Keeps ranks that disagree in step, under Auto without a ratio. Otherwise a faster rank's data
// would weigh more, and a slower rank would end the run alone, and overwrite what the others
// taught. It stores nothing: after a restart the ranks count as level, and are measured anew.
#pragma once

#include <cstdint>
#include <map>

#include "server/exchange/aggregator.h"
#include "server/screening/disagreement.h"

namespace gradwire::server {

// Not thread-safe.
class PaceKeeper {
 public:
  void NoteRound(const std::map<uint32_t, DecodedPush>& pushes);
  // Whether the ranks have been seen to disagree.
  bool disagree() const;
  // Sets the bounds on that rank's steps, if it has any.
  void Advise(uint32_t rank, v1::Result& result) const;

 private:
  Disagreement disagreement_;
  // Of the ranks that trained in the last round: their steps beyond those of the hindmost.
  std::map<uint32_t, uint64_t> leads_;
  uint64_t greatest_lead_ = 0;
  double usual_steps_ = 0;  // Of the hindmost rank in a round.
};

}  // namespace gradwire::server
