// A participant's rounds under explicit settings, which the caller's steps start and finish.
#include <utility>

#include "absl/status/status_macros.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {
namespace {

absl::Status OnlyForReplica() {
  return Invalid("under an automatic rule, only the Replica runs the exchange's rounds");
}

}  // namespace

absl::Status ExamplesInVote() {
  return Invalid(
      "a vote gives every rank one voice, whatever its examples; leave those out, or choose "
      "another aggregation");
}

absl::Status Participant::CheckCanStep() const {
  if (spec_.recipe.automatic()) return OnlyForReplica();
  if (ahead_ || unfinished())
    return Refused("round ", version_ + 1, " is unfinished; call Sync first");
  if (provenance_ != Provenance::kServer)
    return Refused("the exchange is not up to date; call Sync first");
  return absl::OkStatus();
}

bool Participant::CanFuse(std::span<const Slot> slots) const {
  return !device_ && !unfinished() && loaded_.empty() && host_.CheckFits(slots).ok() &&
         host_.mirror().CanFuse(slots, version_);
}

absl::StatusOr<OutgoingPush> Participant::Compress(std::span<Slot> slots,
                                                   const StepOptions& options, StepFacts facts,
                                                   ModelState& state) {
  const Aggregation aggregation = spec_.recipe.aggregation;
  if (options.examples && aggregation == Aggregation::kVote) return ExamplesInVote();
  for (const uint32_t i : loaded_.list()) slots[i].present = false;
  const uint64_t round = earlier_rounds_ + version_ + (ahead_ ? 2 : 1);
  ABSL_ASSIGN_OR_RETURN(SharedBytes payload, store().Compress(slots, round, options, state));
  v1::Push head;
  head.set_examples(
      options.examples.value_or(aggregation == Aggregation::kWeightedMean ? options.weight : 0));
  head.set_counts_examples(options.examples.has_value());
  head.set_last(facts.last);
  head.set_neutral(facts.neutral);
  ABSL_RETURN_IF_ERROR(loaded_.AddTo(head, payload, store(), slots, spec_.layout));
  if (options.model_checksum && !holds_weights()) head.set_model_checksum(*options.model_checksum);
  head.set_context_coding(options.coding == Coding::kContext);
  NameBase(head);
  return client_.MakePush(std::move(head), std::move(payload), spec_.layout);
}

absl::StatusOr<Participant::Synced> Participant::Sync(std::span<Slot> slots, ModelState state) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (spec_.recipe.automatic()) return OnlyForReplica();
  Call call(*this);
  transport_->Pause();
  ahead_ = false;
  ABSL_RETURN_IF_ERROR(PublishOwn(slots));
  ABSL_RETURN_IF_ERROR(MeetServer(call));
  const bool overtaken = restored_.overtaken && holds_weights();
  if (overtaken) {
    store().MarkWeights();
    state = ModelState::kUnknown;
    DropLoaded();
  }
  KeepBuffers(restored_.ahead && (queued_ || client_.push()));
  Synced synced;
  // A process that was stopped within StepAhead completes that call. Otherwise Sync starts no
  // round.
  if (queued_ && restored_.ahead) {
    ABSL_ASSIGN_OR_RETURN(synced.outcome, CompleteRound(call, slots, state));
    Submit(*std::exchange(queued_, std::nullopt));
  } else if (queued_) {
    ABSL_RETURN_IF_ERROR(
        store().TakeBack(std::exchange(queued_, std::nullopt)->payload, /*skipped=*/false));
  }
  const bool runs_ahead = restored_.ahead && client_.push();
  KeepBuffers(runs_ahead);
  if (runs_ahead) {
    state = store().Write(slots, state)->Finish();
  } else {
    holds_weights() ? Fetch() : client_.Open();
    ABSL_ASSIGN_OR_RETURN(synced.outcome, CompleteRound(call, slots, state));
  }
  // What the later process sent came out of this residual, and must not be sent twice. The entries
  // that it sent are among those whose weights have changed since.
  if (overtaken) store().ClearWhereChanged();
  if (!joined()) ABSL_RETURN_IF_ERROR(SupplyIfLacking());
  if (runs_ahead) RunAhead();
  provenance_ = Provenance::kServer;
  restored_ = {};
  synced.kept_local_steps = state == ModelState::kLocalSteps;
  return synced;
}

absl::StatusOr<RoundOutcome> Participant::Step(std::span<Slot> slots, const StepOptions& options,
                                               StepFacts facts) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(CheckCanStep());
  KeepBuffers(false);
  Call call(*this);
  ModelState state = ModelState::kUnknown;
  ABSL_ASSIGN_OR_RETURN(OutgoingPush push, Compress(slots, options, facts, state));
  Submit(std::move(push), /*keep_payload=*/false);
  ABSL_ASSIGN_OR_RETURN(const std::optional<RoundOutcome> outcome,
                        CompleteRound(call, slots, state));
  return outcome.value();
}

absl::StatusOr<std::optional<RoundOutcome>> Participant::StepAhead(std::span<Slot> slots,
                                                                   const StepOptions& options,
                                                                   StepFacts facts) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (!holds_weights() || options.undo_if_skipped || samples_ranks_) {
    return Invalid("overlap needs a weights exchange in which every rank takes part in each round");
  }
  if (!ahead_ || spec_.recipe.automatic()) ABSL_RETURN_IF_ERROR(CheckCanStep());
  Call call(*this);
  // First, because the update is the change from the weights that the last round is about to move.
  ModelState state = ModelState::kUnknown;
  ABSL_ASSIGN_OR_RETURN(queued_, Compress(slots, options, facts, state));
  KeepBuffers(true);
  ABSL_ASSIGN_OR_RETURN(std::optional<RoundOutcome> before, CompleteRound(call, slots, state));
  Submit(*std::exchange(queued_, std::nullopt));
  RunAhead();
  return before;
}

absl::StatusOr<RoundOutcome> Participant::Skip(std::span<Slot> slots, const std::string& reason) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (!ahead_ || spec_.recipe.automatic()) ABSL_RETURN_IF_ERROR(CheckCanStep());
  Call call(*this);
  ModelState state = ModelState::kUnknown;
  KeepBuffers(false);
  if (ahead_) ABSL_RETURN_IF_ERROR(CompleteRound(call, slots, state).status());
  Submit(EmptyPush(reason));
  ABSL_ASSIGN_OR_RETURN(const std::optional<RoundOutcome> outcome,
                        CompleteRound(call, slots, state));
  return outcome.value();
}

absl::Status Participant::Idle(std::span<Slot> slots) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(CheckCanStep());
  Call call(*this);
  OutgoingPush push = EmptyPush();
  push.head.set_last(true);
  push.head.set_idle(true);
  ABSL_RETURN_IF_ERROR(loaded_.AddTo(push.head, push.payload, store(), slots, spec_.layout));
  ABSL_ASSIGN_OR_RETURN(
      push, client_.MakePush(std::move(push.head), std::move(push.payload), spec_.layout));
  Submit(std::move(push));
  ModelState state = ModelState::kUnknown;
  return CompleteRound(call, slots, state).status();
}

absl::Status Participant::AwaitTurn(std::span<Slot> slots, uint64_t until_round) {
  if (!samples_ranks_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(CheckCanStep());
  if (!holds_weights()) return Refused("only a weights exchange samples its workers");
  Call call(*this);
  Fetch(until_round);
  ModelState state = ModelState::kUnknown;
  return CompleteRound(call, slots, state).status();
}

absl::StatusOr<bool> Participant::OthersSkip() {
  ABSL_RETURN_IF_ERROR(transport_->Check());
  if (unfinished() || provenance_ != Provenance::kServer) return false;
  Call call(*this);
  // The result of a round that is running ahead stays with the client until the step applies it.
  absl::Status status = Wait(call);
  if (status.ok() && (client_.rebased() || client_.rolled_back())) return false;
  if (status.ok()) {
    client_.Ready();
    status = Wait(call);
    client_.CancelReady();
  }
  ABSL_RETURN_IF_ERROR(status);
  return client_.asked_to_skip();
}

}  // namespace gradwire::client
