#include "worker/client/exchange/participant.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "proto/policy.h"

namespace gradwire::client {
namespace {

absl::Status OnlyForReplica() {
  return Invalid("under an automatic rule, only the Replica runs the exchange's rounds");
}

}  // namespace

Participant::Participant(const ParticipantContext& context, const std::string& exchange,
                         ExchangeSpec spec)
    : spec_(std::move(spec)),
      samples_ranks_(context.join.policy().participation() != 1),
      world_size_(static_cast<int>(context.join.policy().world_size())),
      awaits_all_(Quorum(context.join.policy()) == context.join.policy().world_size()),
      make_supplier_(context.make_supplier),
      meter_(context.meter),
      buffers_(context.buffers),
      host_(spec_, context.join),
      client_(context.join, exchange, spec_, meter_),
      transport_(context.make_transport(client_)),
      missed_rounds_(context.timeout) {}

absl::Status Participant::UseDevice(std::unique_ptr<Device> device) {
  ABSL_RETURN_IF_ERROR(transport_->Check());
  if (device_ || !holds_weights()) return Invalid("the exchange cannot move to a device");
  const Call call(*this);
  const bool supplied = supplier_ != nullptr;
  StopSupplier();
  transport_->Pause();
  device_ = std::make_unique<DeviceStore>(spec_, world_size_, std::move(device));
  ABSL_RETURN_IF_ERROR(host_.MoveTo(*device_));
  if (supplied) ABSL_RETURN_IF_ERROR(SupplyIfLacking());
  if (ahead_) transport_->Begin();
  return absl::OkStatus();
}

bool Participant::unfinished() const {
  return !ahead_ && (client_.push() || client_.fetching() || client_.has_arrivals() ||
                     restored_.push || queued_);
}

absl::Status Participant::Accept(std::span<const Slot> slots) {
  ABSL_RETURN_IF_ERROR(transport_->Check());
  ABSL_RETURN_IF_ERROR(diverged_);
  return store().CheckFits(slots);
}

absl::Status Participant::CheckReady() const {
  if (spec_.recipe.automatic()) return OnlyForReplica();
  if (ahead_ || unfinished())
    return Refused("round ", version_ + 1, " is unfinished; call Sync first");
  if (provenance_ != Provenance::kServer)
    return Refused("the exchange is not up to date; call Sync first");
  return absl::OkStatus();
}

bool Participant::CanFuse(std::span<const Slot> slots) const {
  return !device_ && !unfinished() && host_.CheckFits(slots).ok() &&
         host_.mirror().CanFuse(slots, version_);
}

void Participant::NameBase(v1::Push& head) {
  head.set_base_version(version_);
  const std::optional<uint32_t> checksum =
      holds_weights() ? store().BaseChecksum() : chain_checksum_;
  if (checksum) head.set_base_checksum(*checksum);
}

absl::StatusOr<OutgoingPush> Participant::Compress(std::span<const Slot> slots,
                                                   const StepOptions& options, ModelState& state) {
  const uint64_t round = earlier_rounds_ + version_ + (ahead_ ? 2 : 1);
  ABSL_ASSIGN_OR_RETURN(SharedBytes payload, store().Compress(slots, round, options, state));
  v1::Push head;
  if (spec_.recipe.aggregation == Aggregation::kWeightedMean) head.set_examples(options.examples);
  if (options.model_checksum && !holds_weights()) head.set_model_checksum(*options.model_checksum);
  head.set_context_coding(options.coding == Coding::kContext);
  NameBase(head);
  return client_.MakePush(std::move(head), std::move(payload), spec_.layout);
}

OutgoingPush Participant::EmptyPush(std::optional<std::string> skip_reason) {
  v1::Push head;
  if (skip_reason) head.set_skip_reason(PlainLine(*skip_reason));
  if (spec_.recipe.automatic()) head.mutable_pace();
  NameBase(head);
  return client_
      .MakePush(std::move(head), skip_reason ? Share("") : EncodeNothing(spec_.layout),
                spec_.layout)
      .value();
}

void Participant::Submit(OutgoingPush push, bool keep_payload) {
  push.head.set_round(pushed_round_ = version_ + 1);
  push.head.set_sequence(++sequence_);
  finishing_ = push.head.last() ? Finishing::kPushed : Finishing::kTraining;
  client_.Push(std::move(push), MaxPayloadBytes(spec_.layout), keep_payload);
}

void Participant::RunAhead() {
  transport_->Begin();
  ahead_ = true;
}

void Participant::Fetch(uint64_t await_turn_until) {
  v1::Fetch fetch;
  fetch.set_await_turn_until(await_turn_until);
  fetch.set_replace_weights(provenance_ == Provenance::kOtherJob);
  if (version_ == 0) fetch.set_initial_checksum(store().Checksum());
  if (version_ == 0 && promises() && !fetch.replace_weights())
    fetch.set_promised_base_checksum(store().BaseChecksum());
  client_.Fetch(std::move(fetch));
}

absl::Status Participant::Wait(Call& call) {
  while (true) {
    ABSL_RETURN_IF_ERROR(call.timer.Without([&] { return transport_->Wait(); }));
    if (!client_.wants_weights()) return absl::OkStatus();
    client_.GiveWeights(Share(store().EncodeWeights()));
  }
}

absl::Status Participant::Absorb(const Whole<v1::RunResponse>& arrival,
                                 ModelStore::Writer& writer) {
  const v1::RunResponse& head = arrival.head;
  std::optional<uint32_t> checksum;
  if (head.has_snapshot()) {
    ABSL_RETURN_IF_ERROR(writer.Replace(arrival.bytes()));
    version_ = head.snapshot().version();
  } else if (head.has_result()) {
    if (!head.result().has_skip_reason()) {
      ABSL_ASSIGN_OR_RETURN(const auto result, client_.DecodeResult(arrival.payload, spec_.layout));
      writer.Apply(result);
      for (size_t i = 0; spec_.recipe.automatic() && i < result.size(); ++i) {
        if (!result[i].absent()) store().NoteTrained(i);
      }
    }
    version_ = head.result().round();
    if (head.result().last()) last_round_ = version_;
    if (head.result().has_checksum()) checksum = head.result().checksum();
  } else if (head.current().has_checksum()) {
    checksum = head.current().checksum();
  }
  if (!checksum || !store().Contradicts(*checksum)) return absl::OkStatus();
  return Damaged("rank ", client_.open().rank(), "'s weights differ from the server's after round ",
                 version_);
}

absl::Status Participant::AbsorbAggregate(const Whole<v1::RunResponse>& arrival,
                                          std::span<Slot> slots) {
  version_ = arrival.head.result().round();
  if (chain_checksum_) chain_checksum_ = ChainChecksum(*chain_checksum_, arrival.head.digest());
  if (arrival.head.result().has_skip_reason()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const auto aggregate, client_.DecodeResult(arrival.payload, spec_.layout));
  for (size_t i = 0; i < aggregate.size(); ++i) {
    slots[i].present = !aggregate[i].absent();
    Expand(aggregate[i], slots[i].values);
  }
  return absl::OkStatus();
}

absl::Status Participant::Settle(const AnsweredPush& answer) {
  const v1::Result& result = *answer.result;
  const bool repeated = result.round() <= repeats_until_ && !result.has_skip_reason();
  finishing_ = !answer.push.head.last() || !result.counted() ? Finishing::kTraining
               : result.last()                               ? Finishing::kAllShared
                                                             : Finishing::kShared;
  if (!result.counted() && !repeated)
    ABSL_RETURN_IF_ERROR(store().TakeBack(answer.push.payload, result.has_skip_reason()));
  if (holds_weights() || !result.expired()) return absl::OkStatus();
  absl::Status lost = client_.SkipExpired(result);
  version_ = client_.version();
  chain_checksum_.reset();
  return lost;
}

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

// It costs a pass over the residual, so it is done seldom enough to take under 1% of the time.
void Participant::MeasureResidual() {
  const absl::Time start = SteadyNow();
  if (start < next_measure_ || spec_.stateless()) return;
  meter_.MeasureResidual(client_.open().exchange(), store().SquaredResidual());
  next_measure_ = start + std::max(absl::Milliseconds(500), 100 * (SteadyNow() - start));
}

absl::StatusOr<std::optional<RoundOutcome>> Participant::Finish(Call& call, std::span<Slot> slots,
                                                                ModelState& state) {
  ahead_ = false;
  const absl::Time start = SteadyNow();
  ABSL_RETURN_IF_ERROR(Wait(call));
  const absl::Duration waited = SteadyNow() - start;
  const bool rolled_back = client_.TakeRollback();
  if (client_.rebased() || rolled_back) state = ModelState::kUnknown;
  if (rolled_back) last_round_.reset();
  // What the client has handed over cannot be had again, so a failure here is for good.
  std::vector<Whole<v1::RunResponse>> arrivals = client_.TakeArrivals();
  if (supplier_ && supplier_->done()) StopSupplier();
  const std::unique_ptr<ModelStore::Writer> writer = store().Write(slots, state);
  for (Whole<v1::RunResponse>& arrival : arrivals) {
    const absl::MutexLock lock(weights_mutex_);
    diverged_ = holds_weights() ? Absorb(std::exchange(arrival, {}), *writer)
                                : AbsorbAggregate(arrival, slots);
    ABSL_RETURN_IF_ERROR(diverged_);
  }
  if (holds_weights()) state = writer->Finish();
  if (rolled_back) LeaveAbandonedRounds();
  const std::optional<AnsweredPush> answer = client_.TakeAnswer();
  if (!answer) return std::nullopt;
  if (!answer->result) {
    // Another rank has replaced the first weights with its checkpoint's, or an admin has rolled
    // back. What was learnt from the old ones is of no use, but the round still needs this rank.
    const v1::Push& lost = answer->push.head;
    store().ForgetUnsent();
    if (queued_) queued_ = EmptyPush();
    finishing_ = Finishing::kTraining;
    if ((rolled_back ? client_.opened().abandoned_version() : version_) >= lost.round())
      return RoundOutcome{lost.round()};
    Submit(lost.has_skip_reason() ? EmptyPush(lost.skip_reason()) : EmptyPush());
    return Finish(call, slots, state);
  }
  ABSL_RETURN_IF_ERROR(Settle(*answer));
  HeedGuard(*answer->result, slots, state);
  MeasureResidual();
  RoundOutcome outcome = OutcomeOf(*answer->result);
  ABSL_RETURN_IF_ERROR(WatchForMisses(outcome, waited));
  return outcome;
}

// Learns how far the job and this rank have come, before anything is sent.
absl::Status Participant::MeetServer(Call& call, bool repeatable) {
  if (provenance_ == Provenance::kServer || restored_.checked) return absl::OkStatus();
  client_.Open();
  ABSL_RETURN_IF_ERROR(Wait(call));
  const v1::Opened& opened = client_.opened();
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
  } else if (restored_.overtaken) {
    repeats_until_ = opened.counted_round();
  }
  // Training goes on without a result only where it would have, had it not stopped.
  restored_.ahead &= !restored_.overtaken && opened.version() <= pushed_round_;
  if (restored_.push && !restored_.unsent)
    client_.Push(*std::exchange(restored_.push, std::nullopt), MaxPayloadBytes(spec_.layout));
  return absl::OkStatus();
}

absl::StatusOr<Participant::Synced> Participant::Sync(std::span<Slot> slots, ModelState state) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (spec_.recipe.automatic()) return OnlyForReplica();
  Call call(*this);
  transport_->Pause();
  ahead_ = false;
  if (holds_weights() && !store().has_weights()) ABSL_RETURN_IF_ERROR(store().Publish(slots));
  ABSL_RETURN_IF_ERROR(MeetServer(call));
  const bool overtaken = restored_.overtaken && holds_weights();
  if (overtaken) {
    store().MarkWeights();
    state = ModelState::kUnknown;
  }
  Synced synced;
  // A process that was stopped within StepAhead completes that call. Otherwise Sync starts no
  // round.
  if (queued_ && restored_.ahead) {
    ABSL_ASSIGN_OR_RETURN(synced.outcome, Finish(call, slots, state));
    Submit(*std::exchange(queued_, std::nullopt));
  } else if (queued_) {
    ABSL_RETURN_IF_ERROR(
        store().TakeBack(std::exchange(queued_, std::nullopt)->payload, /*skipped=*/false));
  }
  const bool runs_ahead = restored_.ahead && client_.push();
  if (runs_ahead) {
    state = store().Write(slots, state)->Finish();
  } else {
    holds_weights() ? Fetch() : client_.Open();
    ABSL_ASSIGN_OR_RETURN(synced.outcome, Finish(call, slots, state));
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
                                               bool last) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(CheckReady());
  Call call(*this);
  ModelState state = ModelState::kUnknown;
  ABSL_ASSIGN_OR_RETURN(OutgoingPush push, Compress(slots, options, state));
  push.head.set_last(last);
  Submit(std::move(push), /*keep_payload=*/false);
  ABSL_ASSIGN_OR_RETURN(const std::optional<RoundOutcome> outcome, Finish(call, slots, state));
  return outcome.value();
}

absl::StatusOr<std::optional<RoundOutcome>> Participant::StepAhead(std::span<Slot> slots,
                                                                   const StepOptions& options,
                                                                   bool last) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (!holds_weights() || options.undo_if_skipped || samples_ranks_) {
    return Invalid("overlap needs a weights exchange in which every rank takes part in each round");
  }
  if (!ahead_ || spec_.recipe.automatic()) ABSL_RETURN_IF_ERROR(CheckReady());
  Call call(*this);
  // First, because the update is the change from the weights that the last round is about to move.
  ModelState state = ModelState::kUnknown;
  ABSL_ASSIGN_OR_RETURN(queued_, Compress(slots, options, state));
  queued_->head.set_last(last);
  ABSL_ASSIGN_OR_RETURN(std::optional<RoundOutcome> before, Finish(call, slots, state));
  Submit(*std::exchange(queued_, std::nullopt));
  RunAhead();
  return before;
}

absl::StatusOr<RoundOutcome> Participant::Skip(std::span<Slot> slots, const std::string& reason) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (!ahead_ || spec_.recipe.automatic()) ABSL_RETURN_IF_ERROR(CheckReady());
  Call call(*this);
  ModelState state = ModelState::kUnknown;
  if (ahead_) ABSL_RETURN_IF_ERROR(Finish(call, slots, state).status());
  Submit(EmptyPush(reason));
  ABSL_ASSIGN_OR_RETURN(const std::optional<RoundOutcome> outcome, Finish(call, slots, state));
  return outcome.value();
}

absl::StatusOr<bool> Participant::OfferFirstWeights(std::span<const Slot> slots) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (!joined() || version_ > 0 || pushed_round_ > 0 || earlier_rounds_ > 0) return false;
  // Loading weights changes a tensor throughout. A smaller edit is shared as part of the step.
  constexpr size_t kParts = 16;
  std::vector<size_t> parameters;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (spec_.layout[i].role == Role::kParameter) parameters.push_back(i);
  }
  const auto loaded = [&](size_t i) { return store().EditedThroughout(slots, i, kParts); };
  if (std::ranges::none_of(store().Edited(slots, parameters), loaded)) return false;
  StopSupplier();
  if (absl::Status published = store().Publish(slots); !published.ok()) {
    ABSL_RETURN_IF_ERROR(SupplyIfLacking());
    return published;
  }
  transport_->Disconnect();
  store().ForgetUnsent();
  provenance_ = Provenance::kOtherJob;
  client_.Reset(0);
  return true;
}

absl::Status Participant::Idle(std::span<Slot> slots) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(CheckReady());
  Call call(*this);
  OutgoingPush push = EmptyPush();
  push.head.set_last(true);
  push.head.set_idle(true);
  Submit(std::move(push));
  ModelState state = ModelState::kUnknown;
  return Finish(call, slots, state).status();
}

absl::Status Participant::AwaitTurn(std::span<Slot> slots, uint64_t until_round) {
  if (!samples_ranks_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(CheckReady());
  if (!holds_weights()) return Refused("only a weights exchange samples its workers");
  Call call(*this);
  Fetch(until_round);
  ModelState state = ModelState::kUnknown;
  return Finish(call, slots, state).status();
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
