#include "server/shards/leader_ledger.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/random.h"
#include "common/formats/archive.h"
#include "proto/policy.h"
#include "server/ledger/local_ledger.h"
#include "server/shards/shard_state.h"
#include "server/shards/sharded_round.h"

namespace gradwire::server {
namespace {

class LeaderLedger final : public Ledger {
 public:
  static absl::StatusOr<std::unique_ptr<Ledger>> Make(const LedgerContext& context,
                                                      ExchangeSpec spec,
                                                      const stored::v1::Placement& placement,
                                                      CallShards call) {
    ABSL_ASSIGN_OR_RETURN(auto memory, context.memory.Reserve(RingBytes(spec, context)));
    return std::unique_ptr<Ledger>(
        new LeaderLedger(context, std::move(spec), placement, std::move(memory), std::move(call)));
  }

  absl::Status Start() override {
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> state, Ledger::Dump());
    ABSL_RETURN_IF_ERROR(ScatterState(state, shards()));
    return Ledger::Start();
  }

  absl::Status SetFirstWeights(std::string_view payload, uint32_t rank) override {
    ABSL_ASSIGN_OR_RETURN(const v1::Manifest slices, ParseManifest(payload, set_.shards()));
    // While the shards change, they may hold parts of two models.
    if (std::exchange(initial_checksum_, std::nullopt)) ABSL_RETURN_IF_ERROR(CheckpointIfDurable());
    ABSL_RETURN_IF_ERROR(shards().SetFirstWeights(rank, slices));
    ABSL_RETURN_IF_ERROR(AskForChecksums());
    initial_checksum_ = checksum_;
    return CheckpointIfDurable();
  }

  absl::StatusOr<std::map<uint32_t, PushNorms>> Screen(
      const std::map<uint32_t, v1::Manifest>& pushes) override {
    return round_.emplace(shards()).Screen(pushes);
  }

  absl::Status Publish(RoundInput input) override {
    ABSL_ASSIGN_OR_RETURN(const v1::Manifest manifest, round_.value().Prepare(input));
    return Commit(NextRecord(input, {}), Share(manifest.SerializeAsString()));
  }

  absl::Status Skip(const std::string& reason) override {
    ABSL_RETURN_IF_ERROR(round_.value().PrepareSkip());
    return Commit(SkipRecord(reason), Share(""));
  }

  absl::Status ReachShards() override {
    ABSL_RETURN_IF_ERROR(shards().Confirm());
    ring_.DropBefore(set_.oldest_result());
    return absl::OkStatus();
  }

  std::optional<uint32_t> Checksum() override {
    if (!checksum_ && initial_checksum_) AskForChecksums().IgnoreError();
    return checksum_;
  }

  absl::StatusOr<std::optional<WeightsSnapshot>> Snapshot() override {
    if (!initial_checksum_) return std::nullopt;
    return SnapshotAt(version());
  }

  std::vector<v1::RoundRange> KeptRounds() const override { return set_.kept_rounds(); }

  absl::StatusOr<WeightsSnapshot> SnapshotAt(uint64_t round) override {
    ABSL_ASSIGN_OR_RETURN(const ShardSet::Snapshot snapshot, shards().TakeSnapshot(round));
    SharedBytes manifest = Share(snapshot.manifest.SerializeAsString());
    const uint32_t digest = Crc32c(*manifest);
    return WeightsSnapshot{std::move(manifest), round, digest, snapshot.checksum};
  }

  absl::StatusOr<std::vector<std::string>> Dump() override {
    ABSL_ASSIGN_OR_RETURN(std::vector<std::string> own, Ledger::Dump());
    ABSL_ASSIGN_OR_RETURN(std::vector<std::string> state, GatherState(shards()));
    state[0] = std::move(own[0]);
    if (!initial_checksum_) state[1].clear();
    return state;
  }

  absl::Status DropShards() override { return shards().Drop(); }

 private:
  LeaderLedger(const LedgerContext& context, ExchangeSpec spec,
               const stored::v1::Placement& placement, MemoryBudget::Reservation memory,
               CallShards call)
      : Ledger(context, std::move(spec), placement, std::move(memory)),
        set_(spec_, placement.servers_size(), std::move(call)) {}

  // Told where the leader stands.
  ShardSet& shards() {
    set_.SetPosition({version(), rollbacks(), lineage(), abandoned_lineage_},
                     ring_.rounds().empty() ? std::string_view() : *ring_.rounds().back().payload);
    return set_;
  }

  absl::Status AskForChecksums() {
    ABSL_ASSIGN_OR_RETURN(const ShardSet::Checksums checksums, shards().ComputeChecksums());
    checksum_ = checksums.crc;
    NoteBaseChecksum(checksums.base);
    return absl::OkStatus();
  }

  absl::Status RestoreTensors(const stored::v1::Exchange& /*record*/, std::string_view /*weights*/,
                              Log::Parts /*downlink*/) override {
    return absl::OkStatus();
  }

  absl::Status Replay(stored::v1::Round round, SharedBytes result, Log::Parts /*more*/) override {
    checksum_.reset();
    Record(round, std::move(result));
    return absl::OkStatus();
  }

  absl::Status Commit(stored::v1::Round round, SharedBytes manifest) {
    round.set_lineage(set_.attempt());
    ABSL_RETURN_IF_ERROR(Replay(round, std::move(manifest), {}));
    const absl::Time start = SteadyNow();
    ABSL_RETURN_IF_ERROR(Store(round, {}));
    if (context_.log.durable()) context_.metrics.ObserveStore(SecondsSince(start));
    const bool checks = initial_checksum_ && version() % kRoundsBetweenChecksums == 0;
    (checks ? AskForChecksums() : shards().Confirm()).IgnoreError();
    ring_.DropBefore(set_.oldest_result());
    return absl::OkStatus();
  }

  absl::Status ReturnTo(uint64_t round, uint64_t /*lineage*/) override {
    if (!initial_checksum_) return Refused("the exchange holds no weights");
    ABSL_RETURN_IF_ERROR(ReachShards());
    const std::vector<v1::RoundRange> kept = set_.kept_rounds();
    if (!Contains(kept, round)) {
      return Refused(
          "not all shards have kept round ", round, "; ",
          kept.empty() ? "none may have --no-state" : "they have " + DescribeRounds(kept));
    }
    // A shard that could not read the round would fail every command after the rollback.
    ABSL_RETURN_IF_ERROR(shards().TakeSnapshot(round).status());
    checksum_.reset();
    Rewind(round, RandomId());
    ABSL_RETURN_IF_ERROR(Checkpoint());
    ReachShards().IgnoreError();
    return absl::OkStatus();
  }

  // A manifest is of no use once the shards have dropped its slices.
  absl::StatusOr<uint64_t> ForgetAllButWeights() override {
    ABSL_RETURN_IF_ERROR(shards().Shrink());
    return 0;
  }

  ShardSet set_;
  std::optional<ShardedRound> round_;
  std::optional<uint32_t> checksum_;  // Of the present weights, once someone has asked.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Ledger>> MakeLedger(const LedgerContext& context, ExchangeSpec spec,
                                                   const stored::v1::Placement& placement,
                                                   const ConnectToShards& connect) {
  if (placement.servers().empty()) return LocalLedger::Make(context, std::move(spec));
  return LeaderLedger::Make(context, std::move(spec), placement, connect(placement));
}

absl::StatusOr<std::unique_ptr<Ledger>> LoadLedger(const LedgerContext& context,
                                                   const ConnectToShards& connect) {
  return Ledger::Load(context, [&](ExchangeSpec spec, const stored::v1::Placement& placement) {
    return MakeLedger(context, std::move(spec), placement, connect);
  });
}

absl::Status MoveLedger(Ledger& ledger, const std::vector<std::string>& servers,
                        const ConnectToShards& connect) {
  return ledger.Move(
      servers, [&](const stored::v1::Placement& placement, std::span<const std::string> state) {
        ShardSet set(ledger.spec(), servers.size(), connect(placement));
        return ScatterState(state, set);
      });
}

}  // namespace gradwire::server
