#include "server/exchange/ledger.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/clock.h"
#include "common/base/errors.h"
#include "proto/convert.h"

namespace gradwire::server {
namespace {

constexpr size_t kKeptBaseChecksums = 64;
// Stored rounds also give way to a checkpoint when they outweigh the state this many times, which
// bounds the disk space.
constexpr uint64_t kMaxLogToStateRatio = 4;
constexpr uint64_t kSmallestStateBytes = 256 << 10;

uint64_t RingBytes(const ExchangeSpec& spec, uint64_t limit) {
  // Beyond the size of the weights, a snapshot is the cheaper way to catch up.
  return spec.kind == ExchangeKind::kWeights ? std::min(limit, MaxPayloadBytes(spec.layout))
                                             : limit;
}

PublishedRound ToPublished(const stored::v1::Round& round, SharedBytes payload) {
  const BitCounts counts = {8 * payload->size(), round.dense_bits(), round.nominal_bits(),
                            round.entropy_bits()};
  const uint32_t digest = Crc32c(*payload);
  return {round.result(), std::move(payload), counts, digest,
          round.has_model_checksum() ? std::optional(round.model_checksum()) : std::nullopt};
}

}  // namespace

uint64_t Ledger::StateBytes(const ExchangeSpec& spec) {
  const uint64_t vectors =
      (MethodOf(spec.recipe.downlink).sparse() ? 1 : 0) + (spec.recipe.outer_momentum != 0 ? 1 : 0);
  return (spec.kind == ExchangeKind::kWeights ? MaxPayloadBytes(spec.layout) : 0) +
         vectors * sizeof(float) * ElementCount(spec.layout);
}

stored::v1::Round Ledger::RoundRecord(const v1::Result& result, const BitCounts& counts,
                                      std::optional<uint32_t> model_checksum) {
  stored::v1::Round round;
  if (model_checksum) round.set_model_checksum(*model_checksum);
  *round.mutable_result() = result;
  round.set_dense_bits(counts.dense_bits);
  round.set_nominal_bits(counts.nominal_bits);
  round.set_entropy_bits(counts.entropy_bits);
  return round;
}

Ledger::Ledger(const LedgerContext& context, ExchangeSpec spec, MemoryBudget::Reservation memory)
    : context_(context),
      spec_(std::move(spec)),
      memory_(std::move(memory)),
      downlink_(spec_.layout, spec_.recipe),
      ring_(RingBytes(spec_, context_.max_ring_bytes)) {}

absl::StatusOr<std::unique_ptr<Ledger>> Ledger::Allocate(const LedgerContext& context,
                                                         ExchangeSpec spec,
                                                         const stored::v1::Placement& placement) {
  const bool leads = !placement.servers().empty();
  const uint64_t bytes = (leads ? 0 : StateBytes(spec) + WorkingBytes(spec.layout)) +
                         RingBytes(spec, context.max_ring_bytes);
  ABSL_ASSIGN_OR_RETURN(MemoryBudget::Reservation memory, context.memory.Reserve(bytes));
  std::unique_ptr<Ledger> ledger(new Ledger(context, std::move(spec), std::move(memory)));
  if (leads) {
    ledger->shards_ =
        std::make_unique<ShardSet>(ledger->spec_, placement, context.connect(placement));
  } else {
    ABSL_RETURN_IF_ERROR(ledger->OpenHistory());
  }
  return ledger;
}

absl::StatusOr<std::unique_ptr<Ledger>> Ledger::Create(const LedgerContext& context,
                                                       ExchangeSpec spec,
                                                       const stored::v1::Placement& placement) {
  ABSL_ASSIGN_OR_RETURN(auto ledger, Allocate(context, std::move(spec), placement));
  if (!ledger->needs_weights()) ledger->NoteBaseChecksum(0);
  if (ledger->shards_) ABSL_RETURN_IF_ERROR(ledger->shards_->Install(ledger->Dump()));
  if (ledger->context_.log.durable()) ABSL_RETURN_IF_ERROR(ledger->Checkpoint());
  return ledger;
}

stored::v1::Mark Ledger::MarkOf(uint32_t rank) const {
  const auto mark = marks_.find(rank);
  return mark != marks_.end() ? mark->second : stored::v1::Mark();
}

absl::Status Ledger::Readmit(uint32_t rank) {
  const auto mark = marks_.find(rank);
  if (mark == marks_.end()) return absl::OkStatus();
  mark->second.mutable_guard()->clear_strikes();
  mark->second.mutable_guard()->clear_set_aside();
  return context_.log.durable() ? Checkpoint() : absl::OkStatus();
}

absl::Status Ledger::ForgetGuardRecord(uint32_t rank) {
  const auto mark = marks_.find(rank);
  if (mark != marks_.end()) mark->second.clear_guard();
  return Readmit(rank);
}

std::optional<uint32_t> Ledger::Checksum() {
  if (!checksum_ && weights_) checksum_ = weights_->Checksum();
  if (!checksum_ && weights_on_shards_) ChecksumOnShards().IgnoreError();
  return checksum_;
}

std::optional<uint32_t> Ledger::BaseChecksum(uint64_t version) const {
  if (version == 0) return first_base_checksum_;
  if (base_on_shards_ && base_on_shards_->first == version) return base_on_shards_->second;
  if (version > version_ || version_ - version >= base_checksums_.size()) return std::nullopt;
  return base_checksums_[base_checksums_.size() - 1 - (version_ - version)];
}

void Ledger::NoteBaseChecksum(uint32_t checksum) {
  if (version_ == 0) {
    first_base_checksum_ = checksum;
    base_checksums_.clear();
  }
  base_checksums_.push_back(checksum);
  if (base_checksums_.size() > kKeptBaseChecksums) base_checksums_.pop_front();
}

std::optional<WeightsSnapshot> Ledger::Snapshot() {
  if (weights_on_shards_) {
    const absl::StatusOr<WeightsSnapshot> snapshot = SnapshotOnShards(version_);
    trouble_with_shards_ = snapshot.status();
    return snapshot.ok() ? std::optional(*snapshot) : std::nullopt;
  }
  if (!weights_) return std::nullopt;
  SharedBytes snapshot = snapshot_.lock();
  if (!snapshot) {
    const bool prepaid = prepaid_snapshot_.expired();
    auto memory = context_.memory.Reserve(prepaid ? 0 : MaxPayloadBytes(spec_.layout));
    if (!memory.ok()) return std::nullopt;
    const auto held = std::make_shared<std::pair<std::string, MemoryBudget::Reservation>>(
        weights_->Encode(), *std::move(memory));
    snapshot_ = snapshot = SharedBytes(held, &held->first);
    snapshot_digest_ = Crc32c(*snapshot);
    if (prepaid) prepaid_snapshot_ = snapshot;
  }
  return WeightsSnapshot{std::move(snapshot), version_, snapshot_digest_, Checksum().value()};
}

absl::Status Ledger::StoreFirstWeights(const std::optional<Weights>& first) {
  NoteBaseChecksum(weights_.value().BaseChecksum());
  // First, so that no crash leaves the weights that these replace as round 0.
  if (kept_) ABSL_RETURN_IF_ERROR(kept_->Clear());
  if (context_.log.durable()) ABSL_RETURN_IF_ERROR(Checkpoint());
  if (first) KeepCheckpoint(0, *first);
  KeepCheckpoint(version_, weights_.value());
  return absl::OkStatus();
}

absl::Status Ledger::SetFirstWeights(std::string_view payload, uint32_t rank) {
  if (shards_) return SetFirstWeightsOnShards(rank, payload);
  ABSL_ASSIGN_OR_RETURN(weights_, Weights::Decode(spec_.layout, payload));
  promised_.reset();
  snapshot_.reset();
  checksum_ = initial_checksum_ = weights_->Checksum();
  return StoreFirstWeights();
}

absl::Status Ledger::Promise(uint32_t initial_checksum, uint32_t base_checksum) {
  promised_.emplace(spec_.layout);
  initial_checksum_ = initial_checksum;
  first_base_checksum_ = base_checksum;
  if (promised_->whole()) return KeepPromise();
  return context_.log.durable() ? Checkpoint() : absl::OkStatus();
}

absl::StatusOr<v1::SupplyResponse> Ledger::Supply(const v1::SupplyRequest& request) {
  if (!promised_) return v1::SupplyResponse();
  if (request.has_piece()) {
    const v1::Piece& piece = request.piece();
    if (piece.version() > version_) return Invalid("a piece is ahead of the server");
    // Its rank has yet to learn that the first weights were replaced.
    if (piece.version() == 0 && piece.base_checksum() != first_base_checksum_)
      return v1::SupplyResponse();
    ABSL_RETURN_IF_ERROR(promised_->Add(piece));
  }
  if (!promised_->whole()) return promised_->AskForPiece(request.next_blocks());
  ABSL_RETURN_IF_ERROR(KeepPromise());
  return v1::SupplyResponse();
}

// Later versions have no checksum to compare with, but from now on each push names its base.
absl::Status Ledger::KeepPromise() {
  auto taken = std::move(promised_.value()).Take(ring_);
  promised_.reset();
  const Weights* const first = !taken.ok()     ? nullptr
                               : version_ == 0 ? &taken->present
                               : taken->first  ? &*taken->first
                                               : nullptr;
  if (!taken.ok() || (first != nullptr && first->Checksum() != initial_checksum_)) {
    promised_.emplace(spec_.layout);
    return Damaged("the weights that were supplied are not those that were promised");
  }
  weights_ = std::move(taken->present);
  return StoreFirstWeights(taken->first);
}

void Ledger::ApplyToWeights(std::span<const CompressedTensor> published) {
  if (!weights_) return;
  weights_->Apply(published);
  checksum_.reset();
  snapshot_.reset();
}

void Ledger::Record(const stored::v1::Round& round, SharedBytes payload) {
  version_ = round.result().round();
  finished_ = round.result().last();
  // Every shard has followed the last rollback by now, so none may come from before it.
  abandoned_lineage_ = lineage_ = round.lineage();
  for (const stored::v1::Mark& mark : round.marks()) marks_[mark.rank()] = mark;
  ring_.Add(ToPublished(round, std::move(payload)), promised_.has_value());
  if (weights_on_shards_) base_checksums_.clear();
  if (promised_ || weights_on_shards_) return;
  NoteBaseChecksum(weights_ ? weights_->BaseChecksum()
                            : ChainChecksum(base_checksums_.back(), ring_.rounds().back().digest));
}

// The weights move by what the workers will decode, and by nothing else.
absl::StatusOr<Ledger::FinalResult> Ledger::Finalize(SharedBytes payload, const Layout& layout,
                                                     Coding coding) const {
  auto published = DecodePayload(payload, layout);
  const size_t dropped =
      published.ok() && weights_ ? weights_->DropOverflows(layout, *published) : 0;
  if (dropped > 0) {
    LOG_EVERY_N_SEC(WARNING, 10)
        << "round " << version_ + 1 << " would carry " << dropped
        << " weights beyond the range of their type, and leaves them as they are";
    payload = Share(EncodePayload(*published));
    published = DecodePayload(payload, layout);
  }
  if (!published.ok()) {
    return absl::InternalError(
        absl::StrCat("the result overflowed: ", published.status().message()));
  }
  if (coding == Coding::kContext) payload = Share(EncodeWithContexts(*published, layout));
  return FinalResult{std::move(payload), *std::move(published), dropped > 0};
}

absl::Status Ledger::Publish(RoundInput input) {
  const absl::Time start = SteadyNow();
  const Layout& layout = spec_.layout.empty() ? input.layout : spec_.layout;
  v1::Result& result = input.result;
  result.set_round(version_ + 1);
  const auto record = [&](const BitCounts& counts) {
    stored::v1::Round round = RoundRecord(result, counts, input.model_checksum);
    round.mutable_marks()->Add(input.marks.begin(), input.marks.end());
    if (input.automatic) {
      round.set_outer_rate(input.automatic->factors.rate);
      round.set_residual_decay(input.automatic->factors.residual_decay);
    }
    return round;
  };
  if (shards_) return PublishOnShards(input, record({}));
  SharedBytes payload = Share(
      spec_.layout.empty() ? EncodePayload(input.aggregate)
      : input.automatic    ? downlink_.Encode(input.aggregate, *input.automatic, context_.threads)
                           : downlink_.Encode(input.aggregate, result.round(), context_.threads));
  ABSL_ASSIGN_OR_RETURN(const FinalResult published,
                        Finalize(std::move(payload), layout, input.coding));
  // Replaying this round would leave what was dropped in the residual.
  if (published.dropped_overflows) rounds_since_checkpoint_ = kMaxStoredRounds;
  ApplyToWeights(published.tensors);
  if (weights_ && result.round() % kRoundsBetweenChecksums == 0)
    result.set_checksum(Checksum().value());
  const stored::v1::Round round = record(CountBits(
      published.tensors, layout, spec_.recipe.downlink.method, published.payload->size()));
  context_.metrics.ObserveCodec(CodecStage::kEncode, SecondsSince(start));
  const bool replayed = context_.log.durable() && downlink_.has_state();
  return Commit(round, published.payload, replayed ? EncodePayload(input.aggregate) : "");
}

absl::Status Ledger::Skip(const std::string& reason) {
  v1::Result result;
  result.set_round(version_ + 1);
  result.set_skip_reason(reason);
  if (!shards_) return Commit(RoundRecord(result, {}), Share(""), "");
  ABSL_RETURN_IF_ERROR(shards()->PrepareSkip());
  return CommitOnShards(RoundRecord(result, {}), Share(""));
}

absl::Status Ledger::Commit(const stored::v1::Round& round, const SharedBytes& payload,
                            std::string_view aggregate) {
  Record(round, payload);
  if (!context_.log.durable()) return absl::OkStatus();
  const absl::Time start = SteadyNow();
  const std::string record = round.SerializeAsString();
  bytes_since_checkpoint_ += record.size() + payload->size() + aggregate.size();
  const uint64_t state_bytes = std::max(kSmallestStateBytes, StateBytes(spec_) + ring_.bytes());
  const bool due = ++rounds_since_checkpoint_ >= kMaxStoredRounds ||
                   bytes_since_checkpoint_ > kMaxLogToStateRatio * state_bytes;
  const std::array<std::string_view, 3> parts = {record, *payload, aggregate};
  absl::Status status = due ? Checkpoint() : context_.log.Append(version_, parts);
  if (status.ok() && kept_ && weights_ && kept_->Due(version_)) KeepCheckpoint(version_, *weights_);
  context_.metrics.ObserveStore(SecondsSince(start));
  return status;
}

// `selected` is empty where it equals the result.
absl::Status Ledger::Apply(const stored::v1::Round& record, std::string_view result,
                           std::string_view aggregate, std::string_view selected) {
  if (record.result().has_skip_reason() || spec_.stateless()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const auto published, DecodePayload(result, spec_.layout));
  if (downlink_.has_state()) {
    ABSL_ASSIGN_OR_RETURN(const auto added, DecodePayload(aggregate, spec_.layout));
    ABSL_ASSIGN_OR_RETURN(const auto taken,
                          selected.empty() ? published : DecodePayload(selected, spec_.layout));
    if (spec_.recipe.automatic()) {
      downlink_.Replay(added, taken, {record.outer_rate(), record.residual_decay()});
    } else {
      downlink_.Replay(added, taken);
    }
  }
  ApplyToWeights(published);
  return absl::OkStatus();
}

absl::Status Ledger::ReplayRound(uint64_t round, Log::Parts parts) {
  stored::v1::Round record;
  if (needs_weights()) return Damaged("it has rounds and no weights");
  if (round != version_ + 1) return Damaged("round ", version_ + 1, " is missing");
  if (parts.size() != 3 || !record.ParseFromString(parts[0]) || record.result().round() != round) {
    return Damaged("round ", round, " is unreadable");
  }
  if (!shards_) ABSL_RETURN_IF_ERROR(Apply(record, parts[1], parts[2], ""));
  if (record.result().has_checksum() && record.result().checksum() != Checksum()) {
    return Damaged("the weights after round ", round, " have the wrong checksum");
  }
  Record(record, Share(std::string(parts[1])));
  ++rounds_since_checkpoint_;
  bytes_since_checkpoint_ += parts[0].size() + parts[1].size() + parts[2].size();
  return absl::OkStatus();
}

stored::v1::Exchange Ledger::Describe() const {
  stored::v1::Exchange exchange;
  *exchange.mutable_spec() = ToProto(spec_);
  exchange.set_version(version_);
  for (const auto& [rank, mark] : marks_) *exchange.add_marks() = mark;
  if (weights_ || promised_ || weights_on_shards_) exchange.set_initial_checksum(initial_checksum_);
  exchange.set_rollbacks(rollbacks_);
  exchange.set_abandoned_version(abandoned_version_);
  exchange.set_lineage(lineage_);
  exchange.set_abandoned_lineage(abandoned_lineage_);
  exchange.set_finished(finished_);
  exchange.set_promised(promised_.has_value());
  exchange.mutable_base_checksums()->Assign(base_checksums_.begin(), base_checksums_.end());
  if (first_base_checksum_) exchange.set_first_base_checksum(*first_base_checksum_);
  if (shards_) *exchange.mutable_placement() = shards_->placement();
  return exchange;
}

// A checkpoint's parts: the record, the weights, the ring's payloads, the downlink's state.
absl::Status Ledger::Checkpoint() {
  stored::v1::Exchange exchange = Describe();
  const std::string weights = weights_ ? weights_->Encode() : "";
  std::vector<std::string_view> parts = {"", weights};
  for (const PublishedRound& round : ring_.rounds()) {
    *exchange.add_ring() = RoundRecord(round.result, round.counts, round.model_checksum);
    parts.push_back(*round.payload);
  }
  for (std::string_view part : downlink_.state().Parts()) parts.push_back(part);
  const std::string record = exchange.SerializeAsString();
  parts[0] = record;
  ABSL_RETURN_IF_ERROR(context_.log.Replace(parts));
  rounds_since_checkpoint_ = bytes_since_checkpoint_ = 0;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Ledger>> Ledger::Restore(const LedgerContext& context,
                                                        Log::Parts parts) {
  stored::v1::Exchange exchange;
  if (parts.size() < 2 || !exchange.ParseFromString(parts[0]) ||
      parts.size() < 2 + static_cast<size_t>(exchange.ring_size())) {
    return Damaged("its checkpoint is unreadable");
  }
  ABSL_ASSIGN_OR_RETURN(ExchangeSpec spec, FromProto(exchange.spec()));
  ABSL_ASSIGN_OR_RETURN(auto ledger, Allocate(context, std::move(spec), exchange.placement()));
  ledger->version_ = exchange.version();
  for (const stored::v1::Mark& mark : exchange.marks()) ledger->marks_[mark.rank()] = mark;
  ledger->rollbacks_ = exchange.rollbacks();
  ledger->abandoned_version_ = exchange.abandoned_version();
  ledger->lineage_ = exchange.lineage();
  ledger->abandoned_lineage_ = exchange.abandoned_lineage();
  ledger->initial_checksum_ = exchange.initial_checksum();
  if (exchange.promised()) {
    ledger->promised_.emplace(ledger->spec_.layout);
  } else if (ledger->shards_) {
    ledger->weights_on_shards_ = exchange.has_initial_checksum();
  } else if (exchange.has_initial_checksum()) {
    ABSL_ASSIGN_OR_RETURN(ledger->weights_, Weights::Decode(ledger->spec_.layout, parts[1]));
  }
  ledger->base_checksums_.assign(exchange.base_checksums().begin(),
                                 exchange.base_checksums().end());
  if (exchange.has_first_base_checksum())
    ledger->first_base_checksum_ = exchange.first_base_checksum();
  // Release 8e4869e stored none.
  if (ledger->base_checksums_.empty() && !ledger->needs_weights() && !exchange.promised() &&
      !ledger->weights_on_shards_) {
    ledger->NoteBaseChecksum(ledger->weights_ ? ledger->weights_->BaseChecksum() : 0);
  }
  size_t next = 2;
  for (const stored::v1::Round& round : exchange.ring()) {
    ledger->ring_.Add(ToPublished(round, Share(std::string(parts[next++]))), exchange.promised());
  }
  ledger->finished_ = exchange.finished() || ledger->last_result().last();
  ABSL_RETURN_IF_ERROR(ledger->downlink_.state().Restore(parts.subspan(next)));
  return ledger;
}

absl::StatusOr<std::unique_ptr<Ledger>> Ledger::Load(const LedgerContext& context) {
  // Reading takes no more than the ledger's working memory, which it reserves only once it has
  // read.
  ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, context.log.LargestEntryBytes());
  ABSL_RETURN_IF_ERROR(context.memory.Reserve(bytes).status());
  std::unique_ptr<Ledger> ledger;
  const auto visit = [&](uint64_t round, Log::Parts parts) -> absl::Status {
    if (ledger) return ledger->ReplayRound(round, parts);
    if (round != 0) return Damaged("its checkpoint is missing");
    ABSL_ASSIGN_OR_RETURN(ledger, Restore(context, parts));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(context.log.Read(visit));
  return ledger;
}

}  // namespace gradwire::server
