#include "worker/client/exchange/explicit_rounds.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

namespace gradwire::client::explicit_rounds {
namespace {

using Call = Participant::Call;

absl::Status Accept(Participant& participant, std::span<const Slot> slots) {
  ABSL_RETURN_IF_ERROR(participant.Accept(slots));
  if (!participant.spec().recipe.automatic()) return absl::OkStatus();
  return Invalid("under an automatic rule, only the Replica runs the exchange's rounds");
}

absl::Status CheckAtRest(const Participant& participant) {
  if (participant.ahead() || participant.unfinished())
    return Refused("round ", participant.version() + 1, " is unfinished; call Sync first");
  return participant.joined() ? absl::OkStatus()
                              : Refused("the exchange is not up to date; call Sync first");
}

absl::StatusOr<OutgoingPush> Compress(Participant& participant, std::span<Slot> slots,
                                      const StepOptions& options, StepFacts facts) {
  const Aggregation aggregation = participant.spec().recipe.aggregation;
  if (options.examples && aggregation == Aggregation::kVote) return ExamplesInVote();
  for (const uint32_t i : participant.loaded().list()) slots[i].present = false;
  ABSL_ASSIGN_OR_RETURN(
      Encoded encoded,
      participant.store().Push({.coding = options.coding,
                                .threads = options.threads,
                                .model = slots,
                                .round = participant.NextRoundOfAll(),
                                .undo_if_skipped = options.undo_if_skipped,
                                .correction = participant.balancer().CorrectionOf(facts.steps)}));
  v1::Push head;
  head.set_examples(
      options.examples.value_or(aggregation == Aggregation::kWeightedMean ? options.weight : 0));
  head.set_counts_examples(options.examples.has_value());
  head.set_data_size(facts.data_size);
  head.set_last(facts.last);
  head.set_neutral(facts.neutral);
  if (options.model_checksum && !participant.holds_weights())
    head.set_model_checksum(*options.model_checksum);
  head.set_context_coding(options.coding == Coding::kContext);
  // A slot's rate is the sum over the round's steps, so more local steps buy no weight either.
  double rate = 0;
  for (const Slot& slot : slots) rate = std::max(rate, slot.present ? slot.rate : 0);
  return participant.MakePush(std::move(head), encoded, {facts.steps, rate});
}

absl::StatusOr<std::optional<RoundOutcome>> Overwrite(Participant& participant, Call& call,
                                                      std::span<Slot> slots) {
  ModelState state = ModelState::kUnknown;
  return participant.CompleteRound(call, slots, state);
}

absl::StatusOr<RoundOutcome> RunRound(Participant& participant, Call& call, std::span<Slot> slots,
                                      OutgoingPush push, bool keep_payload = true) {
  participant.Submit(std::move(push), keep_payload);
  ABSL_ASSIGN_OR_RETURN(const std::optional<RoundOutcome> outcome,
                        Overwrite(participant, call, slots));
  return outcome.value();
}

OutgoingPush TakeQueued(Participant& participant) {
  return std::exchange(participant.queued(), std::nullopt).value();
}

}  // namespace

absl::Status ExamplesInVote() {
  return Invalid(
      "a vote gives every rank one voice, whatever its examples; leave those out, or choose "
      "another aggregation");
}

absl::StatusOr<Synced> Sync(Participant& participant, std::span<Slot> slots, ModelState state) {
  ABSL_RETURN_IF_ERROR(Accept(participant, slots));
  Call call(participant);
  ModelStore& store = participant.store();
  participant.Pause();
  ABSL_RETURN_IF_ERROR(participant.PublishOwn());
  ABSL_ASSIGN_OR_RETURN(const Recovery recovery, participant.Meet(call));
  const bool overtaken = recovery.overtaken && participant.holds_weights();
  if (overtaken) {
    store.MarkWeights();
    state = ModelState::kUnknown;
    participant.DropLoaded();
  }
  Synced synced;
  // A process that was stopped within StepAhead completes that call. Otherwise Sync starts no
  // round.
  if (participant.queued() && recovery.runs_ahead) {
    participant.KeepBuffers(true);
    ABSL_ASSIGN_OR_RETURN(synced.outcome, participant.CompleteRound(call, slots, state));
    participant.Submit(TakeQueued(participant));
  } else if (participant.queued()) {
    ABSL_RETURN_IF_ERROR(store.TakeBack(TakeQueued(participant).payload));
  }
  const bool runs_ahead = recovery.runs_ahead && participant.client().push();
  participant.KeepBuffers(runs_ahead);
  if (runs_ahead) {
    store.WriteModel(state);
  } else {
    participant.holds_weights() ? participant.Fetch() : participant.client().Open();
    ABSL_ASSIGN_OR_RETURN(synced.outcome, participant.CompleteRound(call, slots, state));
  }
  // What the later process sent came out of this residual, and must not be sent twice. The entries
  // that it sent are among those whose weights have changed since.
  if (overtaken) store.ClearWhereChanged();
  if (!participant.joined()) ABSL_RETURN_IF_ERROR(participant.SupplyIfLacking());
  if (runs_ahead) participant.RunAhead();
  participant.NoteJoined();
  synced.kept_local_steps = state == ModelState::kLocalSteps;
  return synced;
}

absl::StatusOr<RoundOutcome> Step(Participant& participant, std::span<Slot> slots,
                                  const StepOptions& options, StepFacts facts) {
  ABSL_RETURN_IF_ERROR(Accept(participant, slots));
  ABSL_RETURN_IF_ERROR(CheckAtRest(participant));
  participant.KeepBuffers(false);
  Call call(participant);
  ABSL_ASSIGN_OR_RETURN(OutgoingPush push, Compress(participant, slots, options, facts));
  return RunRound(participant, call, slots, std::move(push), /*keep_payload=*/false);
}

absl::StatusOr<std::optional<RoundOutcome>> StepAhead(Participant& participant,
                                                      std::span<Slot> slots,
                                                      const StepOptions& options, StepFacts facts) {
  ABSL_RETURN_IF_ERROR(Accept(participant, slots));
  if (!participant.holds_weights() || options.undo_if_skipped || participant.samples_ranks())
    return Invalid("overlap needs a weights exchange in which every rank takes part in each round");
  if (!participant.ahead()) ABSL_RETURN_IF_ERROR(CheckAtRest(participant));
  Call call(participant);
  // First, because the update is the change from the weights that the last round is about to move.
  ABSL_ASSIGN_OR_RETURN(participant.queued(), Compress(participant, slots, options, facts));
  participant.KeepBuffers(true);
  ABSL_ASSIGN_OR_RETURN(std::optional<RoundOutcome> before, Overwrite(participant, call, slots));
  participant.Submit(TakeQueued(participant));
  participant.RunAhead();
  return before;
}

absl::StatusOr<RoundOutcome> Skip(Participant& participant, std::span<Slot> slots,
                                  const std::string& reason) {
  ABSL_RETURN_IF_ERROR(Accept(participant, slots));
  if (!participant.ahead()) ABSL_RETURN_IF_ERROR(CheckAtRest(participant));
  Call call(participant);
  participant.KeepBuffers(false);
  if (participant.ahead()) ABSL_RETURN_IF_ERROR(Overwrite(participant, call, slots).status());
  return RunRound(participant, call, slots, participant.EmptyPush(reason));
}

absl::Status Idle(Participant& participant, std::span<Slot> slots) {
  ABSL_RETURN_IF_ERROR(Accept(participant, slots));
  ABSL_RETURN_IF_ERROR(CheckAtRest(participant));
  Call call(participant);
  v1::Push head;
  head.set_neutral(true);
  head.set_last(true);
  head.set_idle(true);
  const Layout& layout = participant.spec().layout;
  Encoded nothing = Encode(Absent(layout), layout, Coding::kGolomb);
  return RunRound(participant, call, slots, participant.MakePush(std::move(head), nothing))
      .status();
}

absl::Status AwaitTurn(Participant& participant, std::span<Slot> slots, uint64_t until_round) {
  if (!participant.samples_ranks()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Accept(participant, slots));
  ABSL_RETURN_IF_ERROR(CheckAtRest(participant));
  if (!participant.holds_weights()) return Refused("only a weights exchange samples its workers");
  Call call(participant);
  participant.Fetch(until_round);
  return Overwrite(participant, call, slots).status();
}

absl::StatusOr<bool> OthersSkip(Participant& participant) {
  ABSL_RETURN_IF_ERROR(participant.transport().Check());
  if (participant.unfinished() || !participant.joined()) return false;
  Call call(participant);
  RoundClient& client = participant.client();
  // The result of a round that is running ahead stays with the client until the step applies it.
  ABSL_RETURN_IF_ERROR(participant.Wait(call));
  if (client.rebased() || client.rolled_back()) return false;
  client.Ready();
  const absl::Status status = participant.Wait(call);
  client.CancelReady();
  ABSL_RETURN_IF_ERROR(status);
  return client.asked_to_skip();
}

}  // namespace gradwire::client::explicit_rounds
