#include "worker/client/exchange/participant.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/errors.h"
#include "common/compression/bit_counts.h"
#include "common/compression/method.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire::client {
namespace {

absl::Status OutOfTurn() { return Damaged("the server sent a message out of turn"); }

// Whether any two slots share memory, as parameters that were tied through their data do.
bool Overlap(std::span<const Slot> slots) {
  std::vector<std::pair<uintptr_t, size_t>> extents;
  for (const Slot& slot : slots) {
    const std::string_view bytes = TensorView(slot.values).bytes();
    if (!bytes.empty()) extents.emplace_back(std::bit_cast<uintptr_t>(bytes.data()), bytes.size());
  }
  std::ranges::sort(extents);
  const auto meet = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  return std::ranges::adjacent_find(extents, meet) != extents.end();
}

}  // namespace

Participant::Participant(const v1::Join& join, const std::string& exchange, ExchangeSpec spec,
                         Meter& meter)
    : spec_(std::move(spec)),
      world_size_(static_cast<int>(join.policy().world_size())),
      meter_(meter),
      uplink_(spec_.layout, spec_.recipe.uplink, world_size_,
              spec_.stateless() ? DBL_MAX : kMaxUpdateMagnitude) {
  open_.set_job(join.job());
  open_.set_exchange(exchange);
  open_.set_generation(join.generation());
  open_.set_rank(join.rank());
  open_.set_incarnation(join.incarnation());
  *open_.mutable_spec() = ToProto(spec_);
}

absl::Status Participant::Sync(std::span<const MutableTensorView> model) {
  ABSL_RETURN_IF_ERROR(diverged_);
  if (!holds_weights()) return absl::OkStatus();
  if (!weights_) {
    ABSL_ASSIGN_OR_RETURN(weights_, Weights::FromModel(spec_.layout, model));
  }
  fetch_until_ = 0;
  return absl::OkStatus();
}

absl::Status Participant::CheckReady() const {
  ABSL_RETURN_IF_ERROR(diverged_);
  if (pending_) return Refused("round ", pending_->head.round(), " is unfinished; call Sync first");
  if (standing_ != Standing::kInStep)
    return Refused("the exchange is not up to date; call Sync first");
  return absl::OkStatus();
}

absl::Status Participant::Hold(v1::Push head, SharedBytes payload) {
  head.set_round(version_ + 1);
  head.set_digest(Crc32c(*payload));
  PendingPush push = {std::move(head), std::move(payload), {}};
  if (!push.head.has_skip_reason()) {
    ABSL_ASSIGN_OR_RETURN(const auto sent, DecodePayload(push.payload, layout()));
    push.counts = CountBits(sent, layout(), spec_.recipe.uplink.method, push.payload->size());
  }
  pushed_round_ = version_ + 1;
  pending_ = std::move(push);
  return absl::OkStatus();
}

absl::Status Participant::Push(std::span<const Slot> slots, const StepOptions& options,
                               const Layout& layout) {
  ABSL_RETURN_IF_ERROR(CheckReady());
  if (spec_.layout.empty()) {
    ABSL_RETURN_IF_ERROR(ValidateLayout(layout));
    round_layout_ = layout;
    uplink_ = Uplink(layout, Dense(), world_size_, DBL_MAX);
  }
  ABSL_ASSIGN_OR_RETURN(Whole<v1::Push> push, Compress(slots, options));
  if (spec_.layout.empty()) *push.head.mutable_layout() = ToProto(layout);
  return Submit(std::move(push));
}

absl::StatusOr<Whole<v1::Push>> Participant::Compress(std::span<const Slot> slots,
                                                      const StepOptions& options) {
  if (!pending_) ABSL_RETURN_IF_ERROR(CheckReady());
  v1::Push head;
  if (spec_.recipe.aggregation == Aggregation::kWeightedMean) head.set_examples(options.examples);
  const bool rewinds =
      weights_ && FindMethod(spec_.recipe.uplink.method)->sparse && !Overlap(slots);
  std::vector<TensorUpdate> updates(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!slots[i].present) continue;
    Update update = weights_ ? weights_->ChangeOf(i, slots[i].values) : Update{slots[i].values};
    if (rewinds) update.writable = slots[i].values;
    if (const auto& gradient = slots[i].gradient) update = {*gradient, {}, -slots[i].rate};
    updates[i] = {update, slots[i].rate};
  }
  if (options.undo_if_skipped) {
    undo_ = uplink_.state();
  } else {
    undo_.reset();
  }
  const uint64_t round = earlier_rounds_ + version_ + (pending_ ? 2 : 1);
  ABSL_ASSIGN_OR_RETURN(std::string payload,
                        uplink_.Encode(updates, round, open_.rank(), options.threads));
  for (size_t i = 0; rewinds && i < slots.size(); ++i) {
    if (!slots[i].present) Convert(weights_->tensor(i), slots[i].values);
  }
  model_lacks_.reset();
  if (rewinds) model_lacks_.emplace();
  return Whole<v1::Push>{std::move(head), Share(std::move(payload))};
}

bool Participant::CanFuse(std::span<const Slot> slots) const {
  if (!weights_ || Overlap(slots)) return false;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i].gradient && !weights_->Resembles(i, slots[i].values, version_)) return false;
  }
  return true;
}

void Participant::WriteModel(std::span<const MutableTensorView> model) {
  if (!weights_) return;
  if (const auto lacks = std::exchange(model_lacks_, std::nullopt); !lacks) {
    weights_->CopyTo(model);
  } else if (!lacks->empty()) {
    weights_->CopyChanged(*lacks, model);
  }
}

absl::Status Participant::Submit(Whole<v1::Push> push) {
  return Hold(std::move(push.head), std::move(push.payload));
}

void Participant::TakeBack(const Whole<v1::Push>& push) {
  uplink_.TakeBack(DecodePayload(push.payload, layout()).value());
}

absl::Status Participant::Skip(const std::string& reason, const Layout& layout) {
  ABSL_RETURN_IF_ERROR(CheckReady());
  // If the request comes too late, the round's result arrives after all.
  round_layout_ = layout;
  v1::Push head;
  head.set_skip_reason(PlainLine(reason));
  return Hold(std::move(head), Share(""));
}

absl::Status Participant::AwaitTurn(uint64_t until) {
  ABSL_RETURN_IF_ERROR(CheckReady());
  if (!holds_weights()) return Refused("only a weights exchange samples its workers");
  fetch_until_ = until;
  return absl::OkStatus();
}

std::optional<Whole<v1::RunRequest>> Participant::NextRequest() {
  Whole<v1::RunRequest> request;
  if (std::exchange(weights_wanted_, false)) {
    request.payload = Share(weights_.value().Encode());
    request.head.mutable_first_weights()->set_digest(Crc32c(*request.payload));
    return request;
  }
  if (awaiting_reply_ || done()) return std::nullopt;
  if (!opened_) {
    *request.head.mutable_open() = open_;
  } else if (pending_) {
    *request.head.mutable_push() = pending_->head;
    request.payload = pending_->payload;
    meter_.CountPayload(Direction::kUp, pending_->counts);
  } else {
    v1::Fetch& fetch = *request.head.mutable_fetch();
    fetch.set_version(version_);
    fetch.set_await_turn_until(fetch_until_.value());
    fetch.set_replace_weights(standing_ == Standing::kCarriedOver);
    if (standing_ != Standing::kInStep) fetch.set_initial_checksum(weights_.value().Checksum());
  }
  awaiting_reply_ = true;
  return request;
}

void Participant::Preview(const v1::RunResponse& head) {
  const v1::Result& result = head.result();
  if (holds_weights() && pending_ && result.counted() && result.round() == pending_->head.round()) {
    pending_->counted = result;
    pending_->payload = nullptr;
  }
}

absl::Status Participant::Handle(const Whole<v1::RunResponse>& response) {
  const v1::RunResponse& head = response.head;
  if (!awaiting_reply_ || opened_ == head.has_opened()) return OutOfTurn();
  if (head.has_opened()) return OnOpened(head.opened());
  if (head.has_result()) return OnResult(head.result(), response.payload);
  if (!catching_up()) return OutOfTurn();
  if (head.has_send_weights()) {
    weights_wanted_ = true;
    return absl::OkStatus();
  }
  if (head.has_snapshot()) {
    ABSL_ASSIGN_OR_RETURN(weights_, Weights::Decode(spec_.layout, response.bytes()));
    version_ = head.snapshot().version();
    model_lacks_.reset();
    standing_ = Standing::kInStep;
    return absl::OkStatus();
  }
  if (head.current().version() != version_) return OutOfTurn();
  standing_ = Standing::kInStep;
  fetch_until_.reset();
  awaiting_reply_ = false;
  return CheckWeights(head.current().checksum());
}

absl::Status Participant::OnOpened(const v1::Opened& opened) {
  if (opened.version() < version_) {
    return Refused("the server has lost rounds: it is at round ", opened.version(),
                   " and this worker has seen round ", version_);
  }
  if (standing_ == Standing::kRestored) {
    // A later process of this rank has pushed since the state was saved.
    if (opened.counted_round() > std::max(version_, pushed_round_)) {
      pending_.reset();
      if (holds_weights()) {
        // What it sent came out of this residual, and must not be sent twice.
        uplink_.state() = CompressorState(spec_.layout, spec_.recipe.uplink);
      } else {
        version_ = opened.version();
      }
    }
    standing_ = Standing::kInStep;
  } else if (standing_ != Standing::kInStep && !holds_weights()) {
    version_ = opened.version();
    standing_ = Standing::kInStep;
  }
  opened_ = true;
  awaiting_reply_ = false;
  return absl::OkStatus();
}

absl::Status Participant::OnResult(const v1::Result& result, const SharedBytes& payload) {
  if (result.round() != version_ + 1 || (!pending_ && !fetch_until_)) return OutOfTurn();
  if (!result.expired()) ABSL_RETURN_IF_ERROR(Apply(result, payload));
  if (!pending_) return diverged_;
  ABSL_RETURN_IF_ERROR(SettlePush(result));
  awaiting_reply_ = false;
  if (holds_weights()) {
    if (!fetch_until_ && (result.expired() || result.newer_rounds() > 0)) fetch_until_ = 0;
  } else if (result.expired()) {
    version_ = result.round() + result.newer_rounds();
    return Refused("this worker is ", result.newer_rounds(), " rounds behind, and the server no ",
                   "longer has the result of round ", result.round());
  }
  return diverged_;
}

absl::Status Participant::Apply(const v1::Result& result, const SharedBytes& payload) {
  aggregate_.clear();
  if (!result.has_skip_reason()) {
    ABSL_ASSIGN_OR_RETURN(auto tensors, DecodePayload(payload, layout()));
    meter_.CountPayload(Direction::kDown, CountBits(tensors, layout(), spec_.recipe.downlink.method,
                                                    payload->size()));
    if (weights_) {
      weights_->Apply(tensors);
      const bool rewound = model_lacks_ && model_lacks_->empty();
      model_lacks_ = rewound ? std::optional(std::move(tensors)) : std::nullopt;
    } else {
      aggregate_ = std::move(tensors);
    }
  }
  version_ = result.round();
  standing_ = Standing::kInStep;
  if (weights_ && result.has_checksum()) CheckWeights(result.checksum()).IgnoreError();
  return absl::OkStatus();
}

absl::Status Participant::SettlePush(const v1::Result& result) {
  const PendingPush push = std::exchange(pending_, std::nullopt).value();
  outcome_ = {result.round(), result.counted(), static_cast<int>(result.contributors())};
  if (result.has_skip_reason()) outcome_.skip_reason = result.skip_reason();
  meter_.Update([&](Stats& stats) {
    ++stats.rounds;
    if (!result.counted())
      ++(result.has_skip_reason() ? stats.skipped_rounds : stats.missed_rounds);
  });
  if (result.counted() || push.head.has_skip_reason() || spec_.stateless()) return absl::OkStatus();
  if (result.has_skip_reason() && undo_) {
    std::swap(uplink_.state(), *undo_);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const auto sent, DecodePayload(push.payload, layout()));
  uplink_.TakeBack(sent);
  return absl::OkStatus();
}

absl::Status Participant::CheckWeights(uint32_t checksum) {
  if (weights_.value().Checksum() != checksum) {
    diverged_ = Damaged("this worker's weights differ from the server's after round ", version_);
  }
  return diverged_;
}

void Participant::Disconnect() {
  opened_ = awaiting_reply_ = weights_wanted_ = false;
  if (pending_ && pending_->counted) {
    CHECK_OK(SettlePush(v1::Result(*pending_->counted)));
    fetch_until_ = 0;
  }
}

void Participant::Abandon() {
  pending_.reset();
  standing_ = Standing::kNew;
  Disconnect();
}

}  // namespace gradwire::client
