// What a participant does when its pushes come too late, or the guard or an admin steps in.
#include <bit>
#include <utility>

#include "worker/client/exchange/participant.h"

namespace gradwire::client {

absl::Status Participant::WatchForMisses(const RoundOutcome& outcome, absl::Duration waited) {
  if (!holds_weights() || outcome.skip_reason) return absl::OkStatus();
  const auto verdict = missed_rounds_.Note(!outcome.counted, version_, waited, SteadyNow());
  if (verdict == MissedRounds::Verdict::kNone) return absl::OkStatus();
  const std::string text =
      absl::StrCat("the last ", missed_rounds_.in_a_row(), " pushes of rank ",
                   client_.open().rank(), " came too late, up to round ", outcome.round);
  constexpr std::string_view kRemedy = "; use a longer straggler_seconds, or less traffic a round";
  if (verdict == MissedRounds::Verdict::kLinkTooSlow) {
    return OverLimit(text, ": its link is too slow for the rounds", kRemedy);
  }
  transport_->Tell(absl::StrCat(text, kRemedy));
  return absl::OkStatus();
}

void Participant::HeedGuard(const v1::Result& result, std::span<Slot> slots, ModelState& state) {
  if (!result.counted()) return;
  const std::string rank = absl::StrCat("rank ", client_.open().rank());
  clipped_pushes_ += result.clipped() ? 1 : 0;
  if (result.clipped() && std::has_single_bit(clipped_pushes_)) {
    transport_->Tell(absl::StrCat(
        "the guard clipped the push of ", rank, " in round ", result.round(), ", which was ",
        spec_.recipe.lenient_guard ? "far above"
                                   : absl::StrCat("over ", spec_.recipe.guard, " times"),
        " the usual norm (", clipped_pushes_,
        " so far); check this site's data and learning rate"));
  }
  if (std::exchange(set_aside_, result.set_aside()) != result.set_aside()) {
    transport_->Tell(
        set_aside_
            ? absl::StrCat("the guard has set ", rank, " aside from round ", result.round(),
                           ", until its pushes are within the limit again")
            : absl::StrCat("the pushes of ", rank, " count again from round ", result.round()));
  }
  if (!result.clipped() || !result.set_aside()) return;
  // Otherwise what is left of the bad updates would keep a site that has been mended aside.
  store().ForgetUnsent();
  // Under an automatic rule, some of them are in the model too.
  if (spec_.recipe.automatic()) state = store().Write(slots, ModelState::kUnknown)->Finish();
}

void Participant::LeaveAbandonedRounds() {
  store().ForgetUnsent();
  rollbacks_ = client_.opened().rollbacks();
  ++followed_rollbacks_;
  pushed_round_ = version_;
  finishing_ = Finishing::kTraining;
  missed_rounds_.Forget();
  meter_.Update([](Stats& stats) { ++stats.rollbacks; });
  transport_->Tell(absl::StrCat("an admin has rolled the job back, and rank ",
                                client_.open().rank(), " goes on from round ", version_));
}

}  // namespace gradwire::client
