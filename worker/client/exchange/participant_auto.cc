// A participant's rounds under an automatic rule. One push is in flight while the caller trains,
// and one call applies its result and makes the next.
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/round/weight_blocks.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {

absl::StatusOr<std::optional<RoundCost>> Participant::AwaitRound() {
  if (!joined()) return Refused("the exchange is not up to date; call Sync first");
  Call call(*this);
  ABSL_RETURN_IF_ERROR(Wait(call));
  return client_.TakeCost();
}

absl::Status Participant::PushResidual(std::span<const Slot> slots, const TurnPlan& plan) {
  v1::Push head = plan.head;
  NameBase(head);
  SharedBytes payload = head.idle()
                            ? encoder_.EncodeNothing()
                            : anchor_.Encode(slots, plan.sparsity, plan.with_buffers, plan.threads);
  ABSL_RETURN_IF_ERROR(anchor_.Move(payload, plan.shares));
  ABSL_ASSIGN_OR_RETURN(OutgoingPush push,
                        client_.MakePush(std::move(head), std::move(payload), spec_.layout));
  Submit(std::move(push));
  RunAhead();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<RoundOutcome>> Participant::Turn(std::span<Slot> slots,
                                                              const TurnPlan& plan) {
  Call call(*this);
  const absl::Status usable = anchor_.TakeSteps(slots, plan.residual_decay, plan.threads);
  ABSL_RETURN_IF_ERROR(anchor_.Move(nullptr, plan.shares));
  ModelState state = usable.ok() ? ModelState::kAnchored : ModelState::kUnknown;
  auto outcome = Finish(call, slots, state);
  absl::Status status = outcome.ok() ? PushResidual(slots, plan) : outcome.status();
  // Even after an error, because the steps are in the residual now.
  anchor_.CopyTo(slots, plan.threads);
  status.Update(usable);
  ABSL_RETURN_IF_ERROR(status);
  return outcome;
}

absl::Status Participant::LandInto(Call& call, std::span<Slot> slots, ModelState state) {
  ABSL_RETURN_IF_ERROR(anchor_.Move(nullptr, anchor_.shares()));
  absl::Status status = Finish(call, slots, state).status();
  anchor_.CopyTo(slots, 1);
  return status;
}

absl::Status Participant::Land(std::span<Slot> slots, bool answer_only) {
  Call call(*this);
  if (!answer_only && !client_.repeating()) {
    Fetch();
    ABSL_RETURN_IF_ERROR(Wait(call));
  }
  absl::Status usable = anchor_.TakeSteps(slots, 1, 1);
  ABSL_RETURN_IF_ERROR(
      LandInto(call, slots, usable.ok() ? ModelState::kAnchored : ModelState::kUnknown));
  return usable;
}

void Participant::DropAnchor(std::span<Slot> slots) {
  const Call call(*this);
  anchor_.Move(nullptr, {}).IgnoreError();
  mirror_.weights()->CopyTo(ViewsOf(slots));
}

absl::StatusOr<bool> Participant::Rejoin(std::span<Slot> slots, bool has_steps, bool repeatable) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  Call call(*this);
  if (!mirror_.weights()) {
    ABSL_ASSIGN_OR_RETURN(mirror_.weights(), Weights::FromModel(spec_.layout, ViewsOf(slots)));
  }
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
  if (!own) encoder_.SetState(encoder_.EmptyState());
  for (size_t i = 0; own && i < slots.size(); ++i) {
    if (!anchor_.trains(i) && spec_.layout[i].role == Role::kParameter)
      Convert(mirror_.weights()->tensor(i), slots[i].values);
  }
  if (resumes && !has_steps) anchor_.CopyTo(slots, 1);
  if (!resumes) {
    const bool keeps_steps = own && has_steps && anchor_.TakeSteps(slots, 1, 1).ok();
    if (own && restored.push) ABSL_RETURN_IF_ERROR(encoder_.TakeBack(restored.push->payload));
    ABSL_RETURN_IF_ERROR(
        LandInto(call, slots, keeps_steps ? ModelState::kAnchored : ModelState::kUnknown));
  }
  if (make_supplier_ && client_.opened().lacks_weights()) StartSupplier();
  if (client_.push()) RunAhead();
  return own;
}

void Participant::StartSupplier() {
  const auto read = [this, blocks = WeightBlocks(spec_.layout),
                     base_checksum = mirror_.weights()->BaseChecksum()](v1::Piece& piece) {
    if (!blocks.IsPiece(piece.first_block(), piece.blocks()))
      return Damaged("the server asked for blocks that the weights do not have");
    std::string& data = *piece.mutable_data();
    data.clear();
    const absl::MutexLock lock(weights_mutex_);
    for (const auto& [tensor, begin, count] : blocks.Stretches(piece.first_block(), piece.blocks()))
      data.append(mirror_.weights()->tensor(tensor).Slice(begin, count).bytes());
    piece.set_version(version_);
    piece.set_base_checksum(base_checksum);
    piece.set_digest(Crc32c(data));
    return absl::OkStatus();
  };
  supplier_ = make_supplier_(client_.open(), read);
}

}  // namespace gradwire::client
