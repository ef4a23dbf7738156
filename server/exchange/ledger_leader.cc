// A leader's ledger. Its tensors lie on the shards, and it has a manifest for each payload.
#include <algorithm>
#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/random.h"
#include "proto/policy.h"
#include "server/exchange/ledger.h"

namespace gradwire::server {

const stored::v1::Placement& Ledger::placement() const {
  return shards_ ? shards_->placement() : stored::v1::Placement::default_instance();
}

ShardSet* Ledger::shards() {
  if (shards_) {
    shards_->SetPosition(
        {version_, rollbacks_, lineage_, abandoned_lineage_},
        ring_.rounds().empty() ? std::string_view() : *ring_.rounds().back().payload);
  }
  return shards_.get();
}

absl::Status Ledger::ReachShards() {
  if (!shards_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(shards()->Confirm());
  ring_.DropBefore(shards_->oldest_result());
  return absl::OkStatus();
}

absl::Status Ledger::ChecksumOnShards() {
  ABSL_ASSIGN_OR_RETURN(const ShardSet::Checksums checksums, shards()->ComputeChecksums());
  checksum_ = checksums.crc;
  base_on_shards_ = {version_, checksums.base};
  if (version_ == 0) NoteBaseChecksum(checksums.base);
  return absl::OkStatus();
}

absl::StatusOr<WeightsSnapshot> Ledger::SnapshotOnShards(uint64_t round) {
  ABSL_ASSIGN_OR_RETURN(const ShardSet::Snapshot snapshot, shards()->TakeSnapshot(round));
  SharedBytes manifest = Share(snapshot.manifest.SerializeAsString());
  const uint32_t digest = Crc32c(*manifest);
  return WeightsSnapshot{std::move(manifest), round, digest, snapshot.checksum};
}

absl::Status Ledger::SetFirstWeightsOnShards(uint32_t rank, std::string_view manifest) {
  ABSL_ASSIGN_OR_RETURN(const v1::Manifest slices,
                        ParseManifest(manifest, shards_->placement().servers_size()));
  // While the shards change, they may hold parts of two models.
  if (std::exchange(weights_on_shards_, false) && context_.log.durable())
    ABSL_RETURN_IF_ERROR(Checkpoint());
  ABSL_RETURN_IF_ERROR(shards()->SetFirstWeights(rank, slices));
  ABSL_RETURN_IF_ERROR(ChecksumOnShards());
  initial_checksum_ = checksum_.value();
  weights_on_shards_ = true;
  return context_.log.durable() ? Checkpoint() : absl::OkStatus();
}

absl::Status Ledger::PublishOnShards(const RoundInput& input, stored::v1::Round round) {
  ABSL_ASSIGN_OR_RETURN(
      const v1::Manifest manifest,
      shards()->Prepare(input.portions, input.automatic, input.coding, input.loaded));
  return CommitOnShards(std::move(round), Share(manifest.SerializeAsString()));
}

// The round has happened once the leader has stored it. A shard that does not hear so now will with
// the next command.
absl::Status Ledger::CommitOnShards(stored::v1::Round round, const SharedBytes& manifest) {
  round.set_lineage(shards_->attempt());
  checksum_.reset();
  ABSL_RETURN_IF_ERROR(Commit(round, manifest, ""));
  const bool checks = weights_on_shards_ && version_ % kRoundsBetweenChecksums == 0;
  (checks ? ChecksumOnShards() : shards()->Confirm()).IgnoreError();
  ring_.DropBefore(shards_->oldest_result());
  return absl::OkStatus();
}

// Like a round, it has happened once the leader has stored it.
absl::Status Ledger::RollBackOnShards(uint64_t round) {
  if (!weights_on_shards_) return Refused("the exchange holds no weights");
  ABSL_RETURN_IF_ERROR(ReachShards());
  const std::vector<v1::RoundRange> kept = shards_->kept_rounds();
  if (!Contains(kept, round)) {
    return Refused("not all shards have kept round ", round, "; ",
                   kept.empty() ? "none may have --no-state" : "they have " + DescribeRounds(kept));
  }
  // A shard that could not read the round would fail every command after the rollback.
  ABSL_RETURN_IF_ERROR(shards()->TakeSnapshot(round).status());
  Rewind(round, RandomId());
  ABSL_RETURN_IF_ERROR(Checkpoint());
  ReachShards().IgnoreError();
  return absl::OkStatus();
}

absl::Status Ledger::Move(const std::vector<std::string>& servers) {
  stored::v1::Placement placement;
  placement.mutable_servers()->Assign(servers.begin(), servers.end());
  placement.set_number(this->placement().number() + 1);
  if (promised_) return Refused("the exchange does not have its first weights yet");
  ABSL_ASSIGN_OR_RETURN(const auto memory, context_.memory.Reserve(3 * StateBytes(spec_)));
  std::vector<std::string> state = Dump();
  if (shards_) {
    ABSL_ASSIGN_OR_RETURN(std::vector<std::string> gathered, shards()->Dump());
    gathered[0] = std::move(state[0]);
    if (!weights_on_shards_) gathered[1].clear();
    state = std::move(gathered);
  }
  stored::v1::Exchange record;
  std::ignore = record.ParseFromString(state[0]);
  *record.mutable_placement() = placement;
  if (!placement.servers().empty()) {
    ABSL_RETURN_IF_ERROR(ShardSet(spec_, placement, context_.connect(placement)).Install(state));
    state.assign(state.size(), "");
  }
  state[0] = record.SerializeAsString();
  if (kept_) ABSL_RETURN_IF_ERROR(kept_->Clear());
  ABSL_RETURN_IF_ERROR(
      context_.log.Replace(std::vector<std::string_view>(state.begin(), state.end())));
  if (shards_) shards_->Drop().IgnoreError();
  return absl::OkStatus();
}

}  // namespace gradwire::server
