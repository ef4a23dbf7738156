// A participant's rounds under an automatic rule. One push is in flight while the caller trains,
// and one call applies its result and makes the next.
#include <utility>

#include "absl/status/status_macros.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {

absl::StatusOr<std::optional<RoundCost>> Participant::AwaitRound() {
  if (!joined()) return Refused("the exchange is not up to date; call Sync first");
  Call call(*this);
  if (std::exchange(supply_broke_off_, false)) ABSL_RETURN_IF_ERROR(SupplyIfLacking());
  ABSL_RETURN_IF_ERROR(Wait(call));
  return client_.TakeCost();
}

absl::Status Participant::PushResidual(std::span<const Slot> slots, const TurnPlan& plan) {
  v1::Push head = plan.head;
  NameBase(head);
  SharedBytes payload =
      head.idle() ? EncodeNothing(spec_.layout)
                  : store().EncodeResidual(slots, plan.sparsity, plan.with_buffers, plan.threads);
  ABSL_RETURN_IF_ERROR(store().MoveAnchor(payload, plan.shares));
  ABSL_ASSIGN_OR_RETURN(OutgoingPush push,
                        client_.MakePush(std::move(head), std::move(payload), spec_.layout));
  Submit(std::move(push));
  RunAhead();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<RoundOutcome>> Participant::Turn(std::span<Slot> slots,
                                                              const TurnPlan& plan) {
  Call call(*this);
  const absl::Status usable = store().TakeSteps(slots, plan.residual_decay, plan.threads);
  ABSL_RETURN_IF_ERROR(store().MoveAnchor(nullptr, plan.shares));
  ModelState state = usable.ok() ? ModelState::kAnchored : ModelState::kUnknown;
  auto outcome = Finish(call, slots, state);
  absl::Status status = outcome.ok() ? PushResidual(slots, plan) : outcome.status();
  // Even after an error, because the steps are in the residual now.
  store().WriteAnchor(slots, plan.threads);
  status.Update(usable);
  ABSL_RETURN_IF_ERROR(status);
  return outcome;
}

absl::Status Participant::LandInto(Call& call, std::span<Slot> slots, ModelState state) {
  ABSL_RETURN_IF_ERROR(store().MoveAnchor(nullptr, store().shares()));
  absl::Status status = Finish(call, slots, state).status();
  store().WriteAnchor(slots, 1);
  return status;
}

absl::Status Participant::Land(std::span<Slot> slots, bool answer_only) {
  Call call(*this);
  if (!answer_only && !client_.repeating()) {
    Fetch();
    ABSL_RETURN_IF_ERROR(Wait(call));
  }
  absl::Status usable = store().TakeSteps(slots, 1, 1);
  ABSL_RETURN_IF_ERROR(
      LandInto(call, slots, usable.ok() ? ModelState::kAnchored : ModelState::kUnknown));
  return usable;
}

void Participant::DropAnchor(std::span<Slot> slots) {
  const Call call(*this);
  store().MoveAnchor(nullptr, {}).IgnoreError();
  store().Write(slots, ModelState::kUnknown)->Finish();
}

absl::StatusOr<bool> Participant::Rejoin(std::span<Slot> slots, bool has_steps, bool repeatable) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  Call call(*this);
  if (!store().has_weights()) ABSL_RETURN_IF_ERROR(store().Publish(slots));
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
  const Restored restored = std::exchange(restored_, {});
  provenance_ = Provenance::kServer;
  if (!own) store().ForgetUnsent();
  if (own) store().WriteUntrained(slots);
  if (resumes && !has_steps) store().WriteAnchor(slots, 1);
  if (!resumes) {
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
