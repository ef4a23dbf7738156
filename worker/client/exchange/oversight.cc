#include "worker/client/exchange/oversight.h"

#include <bit>
#include <utility>

namespace gradwire::client {

absl::Status Oversight::WatchForMisses(const RoundOutcome& outcome, uint64_t version,
                                       absl::Duration waited) {
  constexpr int kSeveral = 3;
  if (outcome.skip_reason) return absl::OkStatus();
  const absl::Time now = SteadyNow();
  const uint64_t rounds = version - std::exchange(misses_.last_version, version);
  const absl::Duration elapsed = now - std::exchange(misses_.last_time, now);
  misses_.in_a_row = outcome.counted ? 0 : misses_.in_a_row + 1;
  if (misses_.in_a_row <= 1 || waited * rounds <= elapsed) {
    misses_.slow_link_since = now;
    misses_.on_slow_link = 0;
  }
  if (outcome.counted) return absl::OkStatus();
  const std::string text = absl::StrCat("the last ", misses_.in_a_row, " pushes of rank ", rank_,
                                        " came too late, up to round ", outcome.round);
  constexpr std::string_view kRemedy = "; use a longer straggler_seconds, or less traffic a round";
  if (++misses_.on_slow_link >= kSeveral && now - misses_.slow_link_since > timeout_) {
    misses_.slow_link_since = now;
    return OverLimit(text, ": its link is too slow for the rounds", kRemedy);
  }
  if (misses_.in_a_row >= kSeveral && now >= misses_.next_warning) {
    misses_.next_warning = now + absl::Minutes(1);
    transport_.Tell(absl::StrCat(text, kRemedy));
  }
  return absl::OkStatus();
}

void Oversight::WatchGuard(const RoundOutcome& outcome) {
  if (!outcome.counted) return;
  if (outcome.clipped && std::has_single_bit(++clipped_pushes_)) {
    transport_.Tell(absl::StrCat(
        "the guard clipped the push of rank ", rank_, " in round ", outcome.round, ", which was ",
        recipe_.lenient_guard ? "far above" : absl::StrCat("over ", recipe_.guard, " times"),
        " the usual norm (", clipped_pushes_,
        " so far); check this site's data and learning rate"));
  }
  if (std::exchange(set_aside_, outcome.set_aside) == outcome.set_aside) return;
  transport_.Tell(
      set_aside_
          ? absl::StrCat("the guard has set rank ", rank_, " aside from round ", outcome.round,
                         ", until its pushes are within the limit again")
          : absl::StrCat("the pushes of rank ", rank_, " count again from round ", outcome.round));
}

void Oversight::NoteRollback(uint64_t version) {
  misses_ = {};
  transport_.Tell(absl::StrCat("an admin has rolled the job back, and rank ", rank_,
                               " goes on from round ", version));
}

}  // namespace gradwire::client
