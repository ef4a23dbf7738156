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

absl::Status Participant::AwaitLanding() {
  return landed() ? absl::OkStatus() : transport_->WaitOrYield();
}

absl::Status Participant::PushResidual(std::span<const Slot> slots, const TurnPlan& plan) {
  v1::Push head = plan.head;
  NameBase(head);
  SharedBytes payload =
      head.idle() ? EncodeNothing(spec_.layout)
                  : store().EncodeResidual(slots, plan.sparsity, plan.with_buffers, plan.threads);
  ABSL_RETURN_IF_ERROR(loaded_.AddTo(head, payload, store(), slots, spec_.layout));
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
  if (!usable.ok()) DropLoaded();
  ABSL_RETURN_IF_ERROR(store().MoveAnchor(nullptr, plan.shares));
  ModelState state = usable.ok() ? ModelState::kAnchored : ModelState::kUnknown;
  auto outcome = CompleteRound(call, slots, state);
  absl::Status status = outcome.ok() ? PushResidual(slots, plan) : outcome.status();
  // Even after an error, because the steps are in the residual now.
  store().WriteAnchor(slots, plan.threads);
  ReleaseDeclined(slots);
  status.Update(usable);
  ABSL_RETURN_IF_ERROR(status);
  return outcome;
}

absl::Status Participant::LandInto(Call& call, std::span<Slot> slots, ModelState state) {
  ABSL_RETURN_IF_ERROR(store().MoveAnchor(nullptr, store().shares()));
  absl::Status status = CompleteRound(call, slots, state).status();
  store().WriteAnchor(slots, 1);
  ReleaseDeclined(slots);
  return status;
}

absl::Status Participant::Land(std::span<Slot> slots, bool answer_only) {
  Call call(*this);
  if (!answer_only && !client_.repeating()) {
    Fetch();
    ABSL_RETURN_IF_ERROR(Wait(call));
  }
  absl::Status usable = store().TakeSteps(slots, 1, 1);
  if (!usable.ok()) DropLoaded();
  ABSL_RETURN_IF_ERROR(
      LandInto(call, slots, usable.ok() ? ModelState::kAnchored : ModelState::kUnknown));
  return usable;
}

void Participant::DropAnchor(std::span<Slot> slots) {
  const Call call(*this);
  store().MoveAnchor(nullptr, {}).IgnoreError();
  DropLoaded();
  store().Write(slots, ModelState::kUnknown)->Finish();
}

}  // namespace gradwire::client
