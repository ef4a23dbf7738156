// A ledger's way back: exporting an earlier round, and returning to one.
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "server/exchange/ledger.h"

namespace gradwire::server {

absl::Status Ledger::OpenHistory() {
  if (context_.history == nullptr || spec_.kind != ExchangeKind::kWeights) return absl::OkStatus();
  return kept_.emplace(*context_.history, context_.limits, spec_.layout, ring_).Load();
}

// The round is stored already, so training goes on without this checkpoint.
void Ledger::KeepCheckpoint(uint64_t round, const Weights& weights) {
  if (const absl::Status kept = kept_ ? kept_->Keep(round, weights) : absl::OkStatus(); !kept.ok())
    LOG(WARNING) << "error: cannot keep round " << round << " for a rollback: " << kept.message();
}

std::vector<v1::RoundRange> Ledger::KeptRounds() const {
  if (shards_) return shards_->kept_rounds();
  return kept_ && weights_ ? kept_->Rounds(version_) : std::vector<v1::RoundRange>();
}

absl::StatusOr<Weights> Ledger::WeightsAt(uint64_t round) {
  if (spec_.kind != ExchangeKind::kWeights) return Refused("a reduce exchange holds no weights");
  if (!weights_) return Refused("the exchange has no weights yet");
  if (round == version_) return *weights_;
  if (!kept_) return Refused("a server with --no-state keeps no earlier rounds");
  return kept_->WeightsAt(round, version_);
}

absl::StatusOr<WeightsSnapshot> Ledger::SnapshotAt(uint64_t round) {
  if (shards_) return SnapshotOnShards(round);
  ABSL_ASSIGN_OR_RETURN(MemoryBudget::Reservation memory,
                        context_.memory.Reserve(MaxPayloadBytes(spec_.layout)));
  ABSL_ASSIGN_OR_RETURN(const Weights weights, WeightsAt(round));
  const auto held = std::make_shared<std::pair<std::string, MemoryBudget::Reservation>>(
      weights.Encode(), std::move(memory));
  return WeightsSnapshot{SharedBytes(held, &held->first), round, Crc32c(held->first),
                         weights.Checksum()};
}

void Ledger::Rewind(uint64_t round, uint64_t lineage) {
  ++rollbacks_;
  abandoned_lineage_ = std::exchange(lineage_, lineage);
  finished_ = false;
  abandoned_version_ = std::exchange(version_, round);
  checksum_.reset();
  snapshot_.reset();
  ring_.Clear();
  downlink_ = Downlink(spec_.layout, spec_.recipe);
  for (auto& [rank, mark] : marks_) {
    mark.clear_round();
    mark.clear_digest();
  }
  base_checksums_.clear();
  base_on_shards_.reset();
}

absl::Status Ledger::RollBack(uint64_t round, uint64_t lineage) {
  if (!context_.log.durable()) return Refused("a server with --no-state cannot roll back");
  if (shards_) return RollBackOnShards(round);
  ABSL_ASSIGN_OR_RETURN(Weights weights, WeightsAt(round));
  // First, so that no crash leaves checkpoints of rounds that are to be trained again.
  if (kept_) ABSL_RETURN_IF_ERROR(kept_->DropAfter(round));
  // Before the ring is emptied, as it may have the only results that lead to this round.
  KeepCheckpoint(round, weights);
  Rewind(round, lineage);
  weights_ = std::move(weights);
  NoteBaseChecksum(weights_->BaseChecksum());
  return Checkpoint();
}

absl::Status Ledger::Shrink() {
  // Weights that were only promised can still come, and then need the ring.
  if (promised_ || spec_.kind != ExchangeKind::kWeights) return absl::OkStatus();
  if (shards_) ABSL_RETURN_IF_ERROR(shards()->Shrink());
  // The latest results spare followers a download of the whole model, and let a rank that has
  // crashed before it saved repeat its last steps.
  constexpr uint64_t kHeadBytes = 16;
  const uint64_t most_bytes = shards_ ? 0 : MaxPayloadBytes(spec_.layout) / 4;
  uint64_t first = version_ + 1;
  for (uint64_t bytes = 0;; --first) {
    const PublishedRound* const round = ring_.Find(first - 1);
    if (round == nullptr) break;
    bytes += kHeadBytes + round->payload->size();
    if (bytes > most_bytes) break;
  }
  first > version_ ? ring_.Clear() : ring_.DropBefore(first);
  downlink_ = Downlink(spec_.layout, spec_.recipe);
  if (kept_) ABSL_RETURN_IF_ERROR(kept_->Clear());
  if (!context_.log.durable()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Checkpoint());
  return context_.log.ReleaseSpace();
}

}  // namespace gradwire::server
