// Keeps ranks that disagree in step, under Auto without a ratio. Otherwise a faster rank's data
// would weigh more, and a slower rank would end the run alone, and overwrite what the others
// taught. It stores nothing: after a restart the ranks count as level.
#pragma once

#include <cstdint>
#include <map>

#include "server/exchange/aggregator.h"

namespace gradwire::server {

// Not thread-safe.
class PaceKeeper {
 public:
  // The ranks keep in step unless they are known to be `alike`.
  void NoteRound(const std::map<uint32_t, DecodedPush>& pushes, bool alike);
  // Sets the bounds on that rank's steps, if it has any.
  void Advise(uint32_t rank, v1::Result& result) const;

 private:
  bool alike_ = false;
  // Of the ranks that trained in the last round: their steps beyond those of the hindmost.
  std::map<uint32_t, uint64_t> leads_;
  uint64_t greatest_lead_ = 0;
  double usual_steps_ = 0;  // Of the hindmost rank in a round.
};

}  // namespace gradwire::server
