// How a participant takes its place in the rounds: at its start, from a checkpoint, or with other
// first weights.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {

// Learns how far the job and this rank have come, before anything is sent.
absl::Status Participant::MeetServer(Call& call, bool repeatable) {
  if (provenance_ == Provenance::kServer || restored_.checked) return absl::OkStatus();
  if (holds_weights() && spec_.recipe.lenient_guard) {
    std::vector<size_t> trained;
    for (size_t i = 0; i < spec_.layout.size(); ++i) {
      if (spec_.layout[i].role == Role::kParameter && spec_.layout[i].trained) trained.push_back(i);
    }
    client_.mutable_open().set_weights_norm(
        static_cast<float>(std::min<double>(FLT_MAX, std::sqrt(store().SquaredWeights(trained)))));
  }
  client_.Open();
  ABSL_RETURN_IF_ERROR(Wait(call));
  const v1::Opened& opened = client_.opened();
  if (!opened.notice().empty()) transport_->Tell(PlainLine(opened.notice()));
  restored_.checked = true;
  if (client_.rolled_back()) {
    restored_ = {.checked = true, .foreign = true};
    queued_.reset();
  } else {
    rollbacks_ = opened.rollbacks();
  }
  if (opened.finished()) last_round_ = opened.version();
  if (provenance_ == Provenance::kCheckpoint) {
    restored_.overtaken =
        !client_.rolled_back() && opened.counted_round() > std::max(version_, pushed_round_);
    // Also if it is not overtaken: its push may be a repeat, which has a new sequence number.
    if (repeatable && awaits_all_ && !restored_.foreign) {
      if (!restored_.overtaken || opened.oldest_result() <= version_ + 1) {
        restored_.overtaken = false;
        client_.RepeatUntil(opened.counted_round());
      } else {
        transport_->Tell(absl::StrCat(
            "rank ", client_.open().rank(),
            " goes on from the job's weights and cannot repeat its ",
            "run exactly, because the server no longer has the result of round ", version_ + 1));
      }
    }
  } else if (!holds_weights()) {
    client_.SkipTo(version_ = opened.version());
  } else if (provenance_ == Provenance::kOtherJob && opened.has_initial_checksum() &&
             opened.initial_checksum() != store().Checksum()) {
    transport_->Tell(absl::StrCat(
        "rank ", client_.open().rank(), " does not use its saved weights, because the job has ",
        "already finished round ", opened.version(), " from other first weights"));
    restored_.foreign = true;
    store().ForgetUnsent();
  }
  if (!holds_weights() && !chain_checksum_ && version_ == opened.version())
    chain_checksum_ = opened.base_checksum();
  sequence_ = std::max(sequence_, opened.counted_sequence());
  if (restored_.overtaken && holds_weights()) {
    restored_.push.reset();
    queued_.reset();
    finishing_ = Finishing::kTraining;
  } else if (restored_.overtaken) {
    repeats_until_ = opened.counted_round();
  }
  // Training goes on without a result only where it would have, had it not stopped.
  restored_.ahead &= !restored_.overtaken && opened.version() <= pushed_round_;
  if (restored_.push && !restored_.unsent)
    client_.Push(*std::exchange(restored_.push, std::nullopt), MaxPayloadBytes(spec_.layout));
  return absl::OkStatus();
}

absl::StatusOr<bool> Participant::OfferFirstWeights(std::span<const Slot> slots) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (!joined() || version_ > 0 || pushed_round_ > 0 || earlier_rounds_ > 0) return false;
  // Loading weights changes a tensor throughout. A smaller edit is shared as part of the step.
  constexpr size_t kParts = 16;
  std::vector<size_t> parameters;
  std::vector<size_t> of_others;  // Another optimizer may have stepped these already.
  double their_change = 0;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (spec_.layout[i].role != Role::kParameter) continue;
    const bool of_another = slots[i].present && !spec_.layout[i].trained;
    (of_another ? of_others : parameters).push_back(i);
    if (of_another) their_change += store().SquaredChange(slots, i);
  }
  constexpr double kGreatestStep = 0.1;  // As a share of the weights' norm.
  if (their_change > 0 &&
      their_change > kGreatestStep * kGreatestStep * store().SquaredWeights(of_others))
    parameters.insert(parameters.end(), of_others.begin(), of_others.end());
  const auto loaded = [&](size_t i) { return store().EditedThroughout(slots, i, kParts); };
  if (std::ranges::none_of(store().Edited(slots, parameters), loaded)) return false;
  ABSL_RETURN_IF_ERROR(store().Publish(slots));
  supplier_.reset();
  DropLoaded();
  transport_->Disconnect();
  store().ForgetUnsent();
  provenance_ = Provenance::kOtherJob;
  client_.Reset(0);
  return true;
}

absl::StatusOr<bool> Participant::Rejoin(std::span<Slot> slots, bool has_steps, bool repeatable) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  Call call(*this);
  ABSL_RETURN_IF_ERROR(PublishOwn(slots));
  ABSL_RETURN_IF_ERROR(MeetServer(call, repeatable));
  const bool own = provenance_ != Provenance::kOwn && !restored_.overtaken && !restored_.foreign;
  // Training goes on exactly as it would have, had it not stopped.
  const bool resumes =
      own && provenance_ == Provenance::kCheckpoint &&
      (client_.repeating() || client_.opened().version() <= std::max(version_, pushed_round_));
  if (!resumes) {
    Fetch();
    ABSL_RETURN_IF_ERROR(Wait(call));
  }
  // Steps that no round of the other job has taken stay in the model, as they would have there.
  const bool carries_steps =
      own && has_steps && provenance_ == Provenance::kOtherJob && !restored_.push;
  const Restored restored = std::exchange(restored_, {});
  provenance_ = Provenance::kServer;
  if (!own) {
    store().ForgetUnsent();
    DropLoaded();
  }
  if (own) store().WriteUntrained(slots);
  if (resumes && !has_steps) store().WriteAnchor(slots, 1);
  if (carries_steps) {
    ModelState state = ModelState::kLocalSteps;
    ABSL_RETURN_IF_ERROR(CompleteRound(call, slots, state).status());
    if (state != ModelState::kLocalSteps) store().WriteAnchor(slots, 1);
  } else if (!resumes) {
    const bool keeps_steps = own && has_steps && store().TakeSteps(slots, 1, 1).ok();
    if (own && restored.push)
      ABSL_RETURN_IF_ERROR(store().TakeBack(restored.push->payload, /*skipped=*/false));
    ABSL_RETURN_IF_ERROR(
        LandInto(call, slots, keeps_steps ? ModelState::kAnchored : ModelState::kUnknown));
  }
  ABSL_RETURN_IF_ERROR(SupplyIfLacking());
  if (client_.push()) RunAhead();
  return own;
}

}  // namespace gradwire::client
