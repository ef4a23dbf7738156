#include "server/exchange/pace_keeper.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

namespace gradwire::server {

void PaceKeeper::NoteRound(const std::map<uint32_t, DecodedPush>& pushes, bool alike) {
  alike_ = alike;
  std::map<uint32_t, uint64_t> leads;
  for (const auto& [rank, push] : pushes) {
    const v1::Pace& pace = push.head.pace();
    if (!pace.follows_link() || push.head.last()) continue;
    leads[rank] = leads_[rank] + pace.steps();
  }
  leads_ = std::move(leads);
  if (leads_.empty()) return;
  const auto [hindmost, least] =
      *std::ranges::min_element(leads_, {}, [](const auto& lead) { return lead.second; });
  for (uint64_t& lead : std::views::values(leads_)) lead -= least;
  greatest_lead_ = std::ranges::max(std::views::values(leads_));
  const double steps = pushes.at(hindmost).head.pace().steps();
  usual_steps_ = std::lerp(usual_steps_ > 0 ? usual_steps_ : steps, steps, 0.25);
}

// A rank may be ahead by a round, so that jitter makes nobody wait. It gives up a greater lead by
// degrees, so that its data go on counting, and because the limit takes two rounds to show.
void PaceKeeper::Advise(uint32_t rank, v1::Result& result) const {
  const auto lead = leads_.find(rank);
  if (alike_ || lead == leads_.end()) return;
  const double slack = std::max(usual_steps_, 4.0);
  if (lead->second > 0) {
    const double excess = static_cast<double>(lead->second) - slack;
    const double steps = std::max(usual_steps_ - excess / 3, usual_steps_ / 4);
    result.set_most_steps(
        static_cast<uint32_t>(std::clamp<double>(std::round(steps), 1, UINT32_MAX)));
  } else if (static_cast<double>(greatest_lead_) > 2 * slack) {
    // Every push has a step, so one step a round would never catch up.
    result.set_least_steps(4);
  }
}

}  // namespace gradwire::server
