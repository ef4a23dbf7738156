#include "worker/client/exchange/participant.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "proto/policy.h"

namespace gradwire::client {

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
      client_(context.join, exchange, spec_, meter_, context.clock),
      transport_(context.make_transport(client_)),
      missed_rounds_(context.timeout) {
  if (context.run) client_.mutable_open().set_run(*context.run);
}

absl::Status Participant::PublishOwn(std::span<const Slot> slots) {
  if (!holds_weights() || store().has_weights()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(store().Publish(slots));
  if (fingerprint() == 0) set_fingerprint(store().Checksum());
  return absl::OkStatus();
}

void Participant::UpdateLeftAlone() {
  std::vector<bool> alone(loaded_.empty() && !keeps_buffers_ ? 0 : spec_.layout.size());
  for (size_t i = 0; i < alone.size(); ++i)
    alone[i] = loaded_.holds(i) || (keeps_buffers_ && spec_.layout[i].role == Role::kBuffer);
  store().LeaveAlone(std::move(alone));
}

void Participant::KeepBuffers(bool keep) {
  keeps_buffers_ = keep;
  UpdateLeftAlone();
}

void Participant::HoldLoaded(size_t tensor, bool rewound) {
  // What is unsent of the tensor belongs to the values that it had.
  store().ForgetUnsent(tensor);
  if (spec_.recipe.automatic()) store().NoteTrained(tensor);
  loaded_.Hold(tensor, rewound);
  UpdateLeftAlone();
}

void Participant::ReleaseNonFinite(std::span<const Slot> slots) {
  loaded_.ReleaseNonFinite(store(), slots);
  UpdateLeftAlone();
}

void Participant::DropLoaded() {
  loaded_.Clear();
  KeepBuffers(false);
}

void Participant::ReleaseDeclined(std::span<const Slot> slots) {
  if (loaded_.empty()) return;
  declined_ |= loaded_.ReleaseDeclined(store(), slots);
  UpdateLeftAlone();
}

absl::Status Participant::UseDevice(std::unique_ptr<Device> device) {
  ABSL_RETURN_IF_ERROR(transport_->Check());
  if (device_ || !holds_weights()) return Invalid("the exchange cannot move to a device");
  const Call call(*this);
  transport_->Pause();
  device_ = std::make_unique<DeviceStore>(spec_, world_size_, std::move(device));
  ABSL_RETURN_IF_ERROR(host_.MoveTo(*device_));
  UpdateLeftAlone();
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

void Participant::NameBase(v1::Push& head) {
  head.set_base_version(version_);
  const std::optional<uint32_t> checksum =
      holds_weights() ? store().BaseChecksum() : chain_checksum_;
  if (checksum) head.set_base_checksum(*checksum);
}

OutgoingPush Participant::EmptyPush(std::optional<std::string> skip_reason) {
  v1::Push head;
  if (skip_reason) head.set_skip_reason(PlainLine(*skip_reason));
  if (spec_.recipe.automatic()) head.mutable_pace();
  head.set_neutral(true);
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
    loaded_.Heed({}, {});
  } else if (head.has_result()) {
    std::vector<CompressedTensor> result;
    if (!head.result().has_skip_reason()) {
      ABSL_ASSIGN_OR_RETURN(result, client_.DecodeResult(arrival.payload, spec_.layout));
    }
    loaded_.Heed(head.result(), result);
    UpdateLeftAlone();
    if (!result.empty()) writer.Apply(result);
    for (size_t i = 0; i < result.size(); ++i) {
      if (result[i].replaces && spec_.layout[i].role == Role::kParameter) store().ForgetUnsent(i);
      if (spec_.recipe.automatic() && !result[i].absent()) store().NoteTrained(i);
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

// It costs a pass over the residual, so it is done seldom enough to take under 1% of the time.
void Participant::MeasureResidual() {
  const absl::Time start = SteadyNow();
  if (start < next_measure_ || spec_.stateless()) return;
  meter_.MeasureResidual(client_.open().exchange(), store().SquaredResidual());
  next_measure_ = start + std::max(absl::Milliseconds(500), 100 * (SteadyNow() - start));
}

absl::StatusOr<std::optional<RoundOutcome>> Participant::CompleteRound(Call& call,
                                                                       std::span<Slot> slots,
                                                                       ModelState& state) {
  ahead_ = false;
  const absl::Time start = SteadyNow();
  ABSL_RETURN_IF_ERROR(Wait(call));
  const absl::Duration waited = SteadyNow() - start;
  const bool rolled_back = client_.TakeRollback();
  if (client_.rebased() || rolled_back) {
    state = ModelState::kUnknown;
    DropLoaded();
  }
  if (rolled_back) last_round_.reset();
  // What the client has handed over cannot be had again, so a failure here is for good.
  std::vector<Whole<v1::RunResponse>> arrivals = client_.TakeArrivals();
  if (supplier_ && supplier_->done()) supplier_.reset();
  const std::unique_ptr<ModelStore::Writer> writer = store().Write(slots, state);
  for (Whole<v1::RunResponse>& arrival : arrivals) {
    diverged_ = holds_weights() ? Absorb(std::exchange(arrival, {}), *writer)
                                : AbsorbAggregate(arrival, slots);
    ABSL_RETURN_IF_ERROR(diverged_);
  }
  if (holds_weights()) state = writer->Finish();
  if (!spec_.recipe.automatic()) ReleaseDeclined(slots);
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
    return CompleteRound(call, slots, state);
  }
  ABSL_RETURN_IF_ERROR(Settle(*answer));
  HeedGuard(*answer->result, slots, state);
  MeasureResidual();
  RoundOutcome outcome = OutcomeOf(*answer->result);
  ABSL_RETURN_IF_ERROR(WatchForMisses(outcome, waited));
  return outcome;
}

}  // namespace gradwire::client
