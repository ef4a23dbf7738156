#include "server/shards/slice.h"

#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/round/aggregation.h"
#include "common/tensor/bit_kernels.h"
#include "proto/convert.h"
#include "proto/policy.h"
#include "server/screening/push_checks.h"
#include "server/shards/command_format.h"

namespace gradwire::server {
namespace {

constexpr absl::Duration kSnapshotRetention = absl::Seconds(60);

}  // namespace

Slice::Slice(const SliceContext& context, ExchangeSpec whole, const stored::v1::SliceSetup& setup)
    : context_(context),
      whole_(std::move(whole)),
      striping_(whole_.layout, setup.shards()),
      shard_(setup.shard()) {}

// Without its setup, which goes first and comes last, a slice does not exist.
absl::Status Slice::Drop(const SliceContext& context) {
  for (Log* log :
       {&context.setup, &context.prepared, &context.ledger.log, context.ledger.history}) {
    if (log != nullptr) ABSL_RETURN_IF_ERROR(log->Clear());
  }
  return context.ledger.log.ReleaseSpace();
}

absl::Status Slice::Install(const SliceContext& context, const stored::v1::SliceSetup& setup,
                            Log::Parts checkpoint) {
  if (setup.shard() >= setup.shards() || setup.shards() > kMaxShards)
    return Invalid("there is no such shard");
  ABSL_RETURN_IF_ERROR(Drop(context));
  ABSL_RETURN_IF_ERROR(context.ledger.log.Replace(checkpoint));
  const std::string record = setup.SerializeAsString();
  return context.setup.Replace(std::array<std::string_view, 1>{record});
}

absl::StatusOr<std::unique_ptr<Slice>> Slice::Load(const SliceContext& context) {
  stored::v1::SliceSetup setup;
  ABSL_RETURN_IF_ERROR(context.setup.ReadEntry(0, [&](Log::Parts parts) {
    return parts.size() == 1 && setup.ParseFromString(parts[0])
               ? absl::OkStatus()
               : Damaged("a slice's setup is unreadable");
  }));
  if (setup.shards() == 0)
    return Refused("it has no slice of this exchange: it came back without its state");
  ABSL_ASSIGN_OR_RETURN(ExchangeSpec whole, FromProto(setup.spec()));
  std::unique_ptr<Slice> slice(new Slice(context, std::move(whole), setup));
  ABSL_ASSIGN_OR_RETURN(slice->ledger_, LocalLedger::Load(context.ledger));
  if (!slice->ledger_ ||
      !CheckSameLayout(slice->striping_.LayoutOf(setup.shard()), slice->layout()).ok())
    return AsDamagedState(Damaged("a slice does not fit its setup"));
  ABSL_RETURN_IF_ERROR(context.prepared.ReadEntry(0, [&](Log::Parts parts) {
    if (parts.size() == 1) return absl::OkStatus();
    PreparedRound& round = slice->prepared_.emplace();
    if (parts.size() != 4 || !round.record.ParseFromString(parts[0]))
      return Damaged("a prepared round is unreadable");
    round.result = Share(std::string(parts[1]));
    round.aggregate = parts[2];
    round.selected = parts[3];
    return absl::OkStatus();
  }));
  return slice;
}

v1::Partial Slice::InterruptUpload(uint32_t rank) {
  const auto staged = staged_.find(rank);
  if (staged == staged_.end()) return {};
  staged->second.transfer.Interrupt();
  return staged->second.transfer.partial();
}

absl::Status Slice::Accept(const v1::Stage& stage, Staged& staged) {
  staged.first_weights = stage.first_weights();
  if (stage.first_weights()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(staged.tensors, DecodePayload(staged.payload, layout()));
  if (!whole_.stateless())
    ABSL_RETURN_IF_ERROR(CheckPushedTensors(staged.tensors, whole_, stage.base_version()));
  uint64_t bytes = staged.payload->size();
  for (const CompressedTensor& tensor : staged.tensors) bytes += HeapBytes(tensor);
  staged.memory.reset();
  ABSL_ASSIGN_OR_RETURN(staged.memory, context_.ledger.memory.Reserve(bytes));
  context_.ledger.metrics.CountPayload(
      Direction::kUp,
      CountBits(staged.tensors, layout(), whole_.recipe.uplink.method, staged.payload->size()));
  return absl::OkStatus();
}

absl::StatusOr<bool> Slice::Stage(const v1::Stage& stage, v1::UseShardRequest chunk) {
  Staged& staged = staged_[stage.rank()];
  const auto add = [&]() -> absl::StatusOr<bool> {
    if (chunk.has_stage()) {
      staged.transfer.Interrupt();
      ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, Assembler<v1::UseShardRequest>::CheckLength(
                                                      chunk, MaxPayloadBytes(layout())));
      if (chunk.offset() == 0) {
        staged = {};
        ABSL_ASSIGN_OR_RETURN(staged.memory, context_.ledger.memory.Reserve(bytes));
      }
    }
    ABSL_ASSIGN_OR_RETURN(const auto whole, staged.transfer.Add(std::move(chunk)));
    if (whole && std::exchange(staged.payload, whole->payload) == nullptr)
      ABSL_RETURN_IF_ERROR(Accept(stage, staged));
    return whole.has_value();
  };
  absl::StatusOr<bool> whole = add();
  if (!whole.ok()) staged_.erase(stage.rank());
  return whole;
}

const Slice::Staged* Slice::FindStaged(uint32_t rank, uint32_t digest) const {
  const auto staged = staged_.find(rank);
  const bool found = staged != staged_.end() && staged->second.payload &&
                     staged->second.transfer.partial().digest() == digest;
  return found ? &staged->second : nullptr;
}

absl::StatusOr<SharedBytes> Slice::Download(const v1::Download& download, absl::Time now) {
  if (download.snapshot()) {
    if (const auto held = snapshots_.find(download.digest()); held != snapshots_.end()) {
      held->second.last_used = now;
      return held->second.payload;
    }
  } else if (const PublishedRound* round = ledger_->ring().Find(download.round());
             round != nullptr && round->digest == download.digest()) {
    if (download.partial().bytes() == 0)
      context_.ledger.metrics.CountPayload(Direction::kDown, round->counts);
    return round->payload;
  }
  return absl::UnavailableError("it does not hold that slice now");
}

void Slice::Expire(absl::Time now) {
  for (auto& [digest, held] : snapshots_) {
    if (held.payload.use_count() > 1) held.last_used = now;
  }
  std::erase_if(snapshots_, [now](const auto& held) {
    return now - held.second.last_used > kSnapshotRetention;
  });
}

absl::Status Slice::Reach(const stored::v1::Command& command) {
  if (command.rollbacks() == ledger_->rollbacks() + 1 &&
      command.abandoned_lineage() == ledger_->lineage()) {
    prepared_.reset();
    ABSL_RETURN_IF_ERROR(ledger_->RollBack(command.version(), command.lineage()));
  }
  const uint64_t next = ledger_->version() + 1;
  if (command.rollbacks() == ledger_->rollbacks() && command.version() == next && prepared_ &&
      prepared_->record.result().round() == next &&
      prepared_->record.lineage() == command.lineage() &&
      Crc32c(*prepared_->result) == command.result_digest()) {
    for (const auto& [rank, digest] : std::exchange(attempt_, {}).digests) {
      if (FindStaged(rank, digest) != nullptr) staged_.erase(rank);
    }
    ABSL_RETURN_IF_ERROR(ledger_->Follow(std::exchange(prepared_, std::nullopt).value()));
  }
  const bool same_history =
      command.rollbacks() == ledger_->rollbacks() &&
      (command.version() != ledger_->version() || command.lineage() == ledger_->lineage());
  if (!same_history)
    return Refused(
        "its state is from another history of the job than the leader's, as from an older backup; "
        "restore all shards from backups of the same moment");
  if (command.version() == ledger_->version()) return absl::OkStatus();
  return Refused("it is at round ", ledger_->version(), " and the leader at round ",
                 command.version(), ", so one of them has lost rounds");
}

void Slice::Screen(const stored::v1::Command& command, stored::v1::Report& report) {
  attempt_ = {command.attempt()};
  for (const stored::v1::StagedPush& push : command.screen().pushes()) {
    stored::v1::Screened& screened = *report.add_screened();
    const Staged* staged = FindStaged(push.rank(), push.digest());
    if (staged == nullptr || staged->first_weights) continue;
    attempt_.digests[push.rank()] = push.digest();
    screened.set_staged(true);
    if (whole_.recipe.guarded()) {
      const PushNorms squared = SquaredNormsOf(staged->tensors, layout());
      screened.set_squared_parameters(squared.parameters);
      screened.set_squared_buffers(squared.buffers);
    }
    for (const CompressedTensor& tensor : staged->tensors) {
      screened.mutable_present()->push_back(tensor.absent() || tensor.replaces ? 0 : 1);
      if (whole_.recipe.aggregation == Aggregation::kVote)
        screened.add_peaks(tensor.replaces ? 0 : static_cast<float>(Peak(tensor)));
    }
  }
}

absl::Status Slice::Combine(const stored::v1::Propose& propose) {
  std::vector<PushedTensors> pushes;
  for (const stored::v1::Portion& portion : propose.portions()) {
    const auto digest = attempt_.digests.find(portion.rank());
    const Staged* staged =
        digest != attempt_.digests.end() ? FindStaged(digest->first, digest->second) : nullptr;
    if (staged == nullptr)
      return absl::UnavailableError(
          absl::StrCat("rank ", portion.rank(), " has replaced its push"));
    pushes.push_back(
        {staged->tensors, portion.examples(), portion.parameter_scale(), portion.buffer_scale()});
  }
  std::vector<CompressedTensor>& aggregate = attempt_.aggregate.emplace(
      Aggregate(pushes, layout(), whole_.recipe.aggregation, propose.loaded()));
  // A vote's magnitude follows from the whole tensors.
  for (int i = 0; i < propose.rates_size(); ++i) {
    auto* signs = std::get_if<SignForm>(&aggregate[i].form);
    if (signs != nullptr && propose.rates(i) > 0) signs->scale = propose.rates(i);
  }
  attempt_.factors = {propose.outer_rate(), propose.residual_decay()};
  return absl::OkStatus();
}

absl::StatusOr<std::string> Slice::Propose(const stored::v1::Propose& propose) {
  if (std::cmp_not_equal(propose.counts_size(), layout().size()) ||
      propose.rates_size() > propose.counts_size())
    return Invalid("the leader has another layout");
  if (!attempt_.aggregate) ABSL_RETURN_IF_ERROR(Combine(propose));
  std::string candidates = StartPayload();
  for (size_t i = 0; i < layout().size(); ++i) {
    const uint64_t count = propose.counts(static_cast<int>(i));
    const CompressedTensor& aggregate = attempt_.aggregate.value()[i];
    AppendRecord(count > 0 && !aggregate.absent()
                     ? CompressedTensor{aggregate.size, ledger_->downlink().Candidates(
                                                            i, aggregate, attempt_.factors, count)}
                     : CompressedTensor{aggregate.size, AbsentForm{}},
                 candidates);
  }
  return candidates;
}

absl::Status Slice::Prepare(const stored::v1::Prepare& prepare, Log::Parts parts,
                            stored::v1::Report& report) {
  PreparedRound round;
  if (prepare.skipped()) {
    round.record.mutable_result()->set_round(ledger_->version() + 1);
    round.record.mutable_result()->set_skip_reason("");
    round.result = Share("");
  } else {
    if (!attempt_.aggregate || parts.size() != 1)
      return Invalid("a round is prepared after its proposal");
    ABSL_ASSIGN_OR_RETURN(auto selected, DecodePayload(parts[0], layout()));
    ABSL_ASSIGN_OR_RETURN(
        round, ledger_->Prepare(*attempt_.aggregate, std::move(selected), attempt_.factors,
                                prepare.context_coding() ? Coding::kContext : Coding::kGolomb));
  }
  round.record.set_lineage(attempt_.id);
  if (context_.prepared.durable()) {
    const std::string record = round.record.SerializeAsString();
    ABSL_RETURN_IF_ERROR(context_.prepared.Replace(
        std::array<std::string_view, 4>{record, *round.result, round.aggregate, round.selected}));
  }
  report.set_digest(Crc32c(*round.result));
  prepared_ = std::move(round);
  return absl::OkStatus();
}

void Slice::AddChecksums(const Weights& weights, stored::v1::Report& report) const {
  for (size_t tensor = 0; tensor < layout().size(); ++tensor) {
    uint32_t hash = 0;
    for (const Striping::Stripe& stripe : striping_.StripesOf(tensor)) {
      if (stripe.shard != shard_) continue;
      const TensorView values = weights.tensor(tensor).Slice(stripe.begin_in_slice, stripe.size);
      report.add_stripe_checksums(Crc32c(values.bytes()));
      hash += HashOfPart(values, stripe.begin);
    }
    report.add_hashes(hash);
  }
}

absl::Status Slice::Look(const stored::v1::Look& look, absl::Time now, stored::v1::Report& report) {
  if (!look.checksums() && !look.has_snapshot_round()) return absl::OkStatus();
  const Weights* weights = ledger_->weights();
  if (weights == nullptr) return Refused("it has no weights");
  if (look.has_snapshot_round() && look.snapshot_round() != ledger_->version()) {
    ABSL_ASSIGN_OR_RETURN(const WeightsSnapshot snapshot,
                          ledger_->SnapshotAt(look.snapshot_round()));
    ABSL_ASSIGN_OR_RETURN(const Weights earlier, Weights::Decode(layout(), *snapshot.payload));
    AddChecksums(earlier, report);
    report.set_digest(snapshot.digest);
    snapshots_[snapshot.digest] = {snapshot.payload, now};
    return absl::OkStatus();
  }
  AddChecksums(*weights, report);
  if (!look.has_snapshot_round()) return absl::OkStatus();
  // Those that were asked for a moment ago are about to be downloaded.
  std::erase_if(snapshots_, [now](const auto& held) {
    return held.second.payload.use_count() == 1 && now - held.second.last_used > absl::Seconds(5);
  });
  ABSL_ASSIGN_OR_RETURN(const std::optional<WeightsSnapshot> snapshot, ledger_->Snapshot());
  if (!snapshot) return absl::UnavailableError("it has no memory for another snapshot");
  report.set_digest(snapshot->digest);
  snapshots_[snapshot->digest] = {snapshot->payload, now};
  return absl::OkStatus();
}

absl::StatusOr<std::string> Slice::Obey(const stored::v1::Command& command, Log::Parts parts,
                                        absl::Time now) {
  ABSL_RETURN_IF_ERROR(Reach(command));
  if ((command.has_propose() || command.has_prepare()) && command.attempt() != attempt_.id)
    return absl::UnavailableError("it has restarted during the round");
  stored::v1::Report report;
  std::vector<std::string> more;
  if (command.has_screen()) {
    Screen(command, report);
  } else if (command.has_propose()) {
    ABSL_ASSIGN_OR_RETURN(more.emplace_back(), Propose(command.propose()));
  } else if (command.has_prepare()) {
    ABSL_RETURN_IF_ERROR(Prepare(command.prepare(), parts, report));
  } else if (command.has_first_weights()) {
    const Staged* staged =
        FindStaged(command.first_weights().rank(), command.first_weights().digest());
    if (staged == nullptr || !staged->first_weights)
      return absl::UnavailableError("it does not have its slice of the first weights");
    if (ledger_->version() > 0) return Refused("it has finished rounds already");
    ABSL_RETURN_IF_ERROR(ledger_->SetFirstWeights(*staged->payload, 0));
    staged_.erase(command.first_weights().rank());
  } else if (command.has_shrink()) {
    prepared_.reset();
    staged_.clear();
    ABSL_RETURN_IF_ERROR(context_.prepared.Clear());
    ABSL_RETURN_IF_ERROR(ledger_->Shrink());
  } else if (command.has_dump()) {
    ABSL_ASSIGN_OR_RETURN(more, ledger_->Dump());
  } else {
    ABSL_RETURN_IF_ERROR(Look(command.look(), now, report));
    if (const auto& results = ledger_->ring().rounds(); !results.empty())
      report.set_oldest_result(results.front().result.round());
    const std::vector<v1::RoundRange> kept = ledger_->KeptRounds();
    report.mutable_kept_rounds()->Assign(kept.begin(), kept.end());
  }
  return Pack(report, std::vector<std::string_view>(more.begin(), more.end()));
}

}  // namespace gradwire::server
