// The lasting state of one exchange: what its finished rounds have made.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/round/downlink.h"
#include "common/round/weights.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/exchange/kept_checkpoints.h"
#include "server/exchange/promised_weights.h"
#include "server/exchange/result_ring.h"
#include "server/metrics/metrics.h"
#include "server/runtime/memory_budget.h"
#include "server/shards/shard_set.h"
#include "server/storage/log.h"

namespace gradwire::server {

// What a ledger works with. All of it outlives the ledger.
struct LedgerContext {
  Log& log;
  MemoryBudget& memory;
  JobMetrics& metrics;
  uint64_t max_ring_bytes;
  int threads = 1;         // For selecting from a large tensor.
  Log* history = nullptr;  // For earlier checkpoints, if any are kept.
  Limits limits = {};
  std::function<CallShards(const stored::v1::Placement&)> connect = nullptr;
};

// What a round's pushes come to.
struct RoundInput {
  std::vector<CompressedTensor> aggregate;
  Layout layout = {};  // Only if the exchange has none.
  std::vector<stored::v1::Mark> marks = {};
  std::optional<uint32_t> model_checksum = std::nullopt;
  v1::Result result = {};             // Without its round.
  std::vector<uint32_t> loaded = {};  // The parameters that this round takes whole.
  std::optional<AutoRound> automatic = std::nullopt;
  Coding coding = Coding::kGolomb;  // Of the result.
  // In place of the aggregate, if the pushes lie on shards.
  std::vector<stored::v1::Portion> portions = {};
};

// A shard's part of a round that its leader may yet give up.
struct PreparedRound {
  stored::v1::Round record = {};
  SharedBytes result = nullptr;
  std::string aggregate = "";
  std::string selected = "";  // Only if the result lacks some of that.
};

// The weights as they travel.
struct WeightsSnapshot {
  SharedBytes payload;
  uint64_t version;
  uint32_t digest;    // Of the payload,
  uint32_t checksum;  // and of the weights.
};

// With a durable log, every change is durable before its call returns. After an error of code
// kInternal the memory may be ahead of the log, and the ledger must be dropped. Not thread-safe.
class Ledger {
 public:
  static absl::StatusOr<std::unique_ptr<Ledger>> Create(
      const LedgerContext& context, ExchangeSpec spec, const stored::v1::Placement& placement = {});
  // Null if the log is empty.
  static absl::StatusOr<std::unique_ptr<Ledger>> Load(const LedgerContext& context);

  const ExchangeSpec& spec() const { return spec_; }
  // The number of finished rounds.
  uint64_t version() const { return version_; }
  const ResultRing& ring() const { return ring_; }
  // Empty if the ring has none.
  const v1::Result& last_result() const {
    return ring_.rounds().empty() ? v1::Result::default_instance() : ring_.rounds().back().result;
  }
  // Whether the last round was the last of all its ranks.
  bool finished() const { return finished_; }
  const Downlink& downlink() const { return downlink_; }
  // The last counted push of `rank`; of round 0 if there is none.
  stored::v1::Mark MarkOf(uint32_t rank) const;
  const std::map<uint32_t, stored::v1::Mark>& marks() const { return marks_; }
  // Clears the guard's strikes against the rank.
  absl::Status Readmit(uint32_t rank);
  // Also forgets its norms and its count of clipped pushes.
  absl::Status ForgetGuardRecord(uint32_t rank);
  // What a push that started from `version` must name. Only the latest versions' and version 0's
  // are known.
  std::optional<uint32_t> BaseChecksum(uint64_t version) const;

  bool needs_weights() const {
    return spec_.kind == ExchangeKind::kWeights && !weights_ && !promised_ && !weights_on_shards_;
  }
  // Set from a promise until all the weights have arrived. The ring keeps every round meanwhile, so
  // that any rank that still has the first weights can supply them.
  const std::optional<PromisedWeights>& promised() const { return promised_; }
  // These three require weights or a promise.
  uint32_t initial_checksum() const { return initial_checksum_; }
  // Empty while the weights are only promised.
  std::optional<uint32_t> Checksum();
  // Empty then too, and when there is no memory for another snapshot, or a shard fails.
  std::optional<WeightsSnapshot> Snapshot();

  // `rank` matters only where `payload` is its manifest.
  absl::Status SetFirstWeights(std::string_view payload, uint32_t rank = 0);
  // In place of that, before the first round: lets rounds begin from weights with these checksums.
  absl::Status Promise(uint32_t initial_checksum, uint32_t base_checksum);
  // Takes the request's piece, if it has one, and asks for the next.
  absl::StatusOr<v1::SupplyResponse> Supply(const v1::SupplyRequest& request);
  // Finishes the next round.
  absl::Status Publish(RoundInput input);
  // Finishes the next round without changing anything.
  absl::Status Skip(const std::string& reason);

  // Writes the whole state, which replaces the stored rounds.
  absl::Status Checkpoint();

  // In ledger_history.cc.
  std::vector<v1::RoundRange> KeptRounds() const;
  absl::StatusOr<WeightsSnapshot> SnapshotAt(uint64_t round);
  // Makes that round the newest, and forgets the residual, the momentum and all later rounds.
  // `lineage` is for a shard.
  absl::Status RollBack(uint64_t round, uint64_t lineage = 0);
  // Forgets all but the weights, and gives the space back.
  absl::Status Shrink();
  // As in Opened.
  uint64_t rollbacks() const { return rollbacks_; }
  uint64_t abandoned_version() const { return abandoned_version_; }
  // As in the stored Exchange.
  uint64_t lineage() const { return lineage_; }

  // In ledger_leader.cc. For a leader, whose other calls may also fail with the error of a shard,
  // which changes nothing:
  bool sharded() const { return shards_ != nullptr; }
  const stored::v1::Placement& placement() const;
  // Null on one server.
  ShardSet* shards();
  // Brings them to the last round, and forgets the results that they no longer hold.
  absl::Status ReachShards();
  // Why Snapshot last gave nothing, if it was for them.
  const absl::Status& trouble_with_shards() const { return trouble_with_shards_; }
  // Stores the exchange on these servers, or on this one if there are none. The ledger must then be
  // dropped. Earlier rounds are not kept.
  absl::Status Move(const std::vector<std::string>& servers);
  // For a shard, in ledger_slice.cc:
  const Weights* weights() const { return weights_ ? &*weights_ : nullptr; }
  CompressedTensor Candidates(size_t tensor, const CompressedTensor& aggregate,
                              OuterFactors factors, size_t count) {
    return downlink_.Candidates(tensor, aggregate, factors, count);
  }
  // A checkpoint without the ring.
  std::vector<std::string> Dump() const;
  // A tensor of `selected` is absent where the leader has not selected from it.
  absl::StatusOr<PreparedRound> Prepare(std::span<const CompressedTensor> aggregate,
                                        std::span<const CompressedTensor> selected,
                                        OuterFactors factors, Coding coding) const;
  absl::Status ApplyPrepared(const PreparedRound& round);

  // The memory to set aside for aggregating a round of this layout.
  static uint64_t WorkingBytes(const Layout& layout) { return 2 * MaxPayloadBytes(layout); }

 private:
  // A CRC costs a pass over the weights at both ends.
  static constexpr uint64_t kRoundsBetweenChecksums = 32;
  // Stored rounds give way to a checkpoint at this many, which bounds the time to recover.
  static constexpr uint64_t kMaxStoredRounds = 1000;

  // A result as it is published.
  struct FinalResult {
    SharedBytes payload;
    std::vector<CompressedTensor> tensors;
    bool dropped_overflows = false;
  };

  static uint64_t StateBytes(const ExchangeSpec& spec);
  static stored::v1::Round RoundRecord(const v1::Result& result, const BitCounts& counts,
                                       std::optional<uint32_t> model_checksum = std::nullopt);

  Ledger(const LedgerContext& context, ExchangeSpec spec, MemoryBudget::Reservation memory);
  static absl::StatusOr<std::unique_ptr<Ledger>> Allocate(const LedgerContext& context,
                                                          ExchangeSpec spec,
                                                          const stored::v1::Placement& placement);
  static absl::StatusOr<std::unique_ptr<Ledger>> Restore(const LedgerContext& context,
                                                         Log::Parts parts);
  absl::Status ReplayRound(uint64_t round, Log::Parts parts);
  absl::Status Apply(const stored::v1::Round& record, std::string_view result,
                     std::string_view aggregate, std::string_view selected);
  absl::StatusOr<FinalResult> Finalize(SharedBytes payload, const Layout& layout,
                                       Coding coding) const;
  // Without the ring.
  stored::v1::Exchange Describe() const;
  absl::Status KeepPromise();
  // `first` are those of round 0, if the present ones are of a later round.
  absl::Status StoreFirstWeights(const std::optional<Weights>& first = std::nullopt);
  absl::Status OpenHistory();
  void KeepCheckpoint(uint64_t round, const Weights& weights);
  absl::StatusOr<Weights> WeightsAt(uint64_t round);
  void ApplyToWeights(std::span<const CompressedTensor> published);
  void NoteBaseChecksum(uint32_t checksum);
  void Record(const stored::v1::Round& round, SharedBytes payload);
  absl::Status Commit(const stored::v1::Round& round, const SharedBytes& payload,
                      std::string_view aggregate);

  absl::Status ChecksumOnShards();
  absl::StatusOr<WeightsSnapshot> SnapshotOnShards(uint64_t round);
  absl::Status SetFirstWeightsOnShards(uint32_t rank, std::string_view manifest);
  absl::Status PublishOnShards(const RoundInput& input, stored::v1::Round round);
  absl::Status CommitOnShards(stored::v1::Round round, const SharedBytes& manifest);
  absl::Status RollBackOnShards(uint64_t round);
  void Rewind(uint64_t round, uint64_t lineage);

  LedgerContext context_;
  ExchangeSpec spec_;
  MemoryBudget::Reservation memory_;
  uint64_t version_ = 0;
  std::optional<Weights> weights_;
  std::optional<PromisedWeights> promised_;
  uint32_t initial_checksum_ = 0;
  Downlink downlink_;
  std::map<uint32_t, stored::v1::Mark> marks_;
  ResultRing ring_;
  std::optional<KeptCheckpoints> kept_;
  uint64_t rollbacks_ = 0;
  uint64_t abandoned_version_ = 0;
  uint64_t lineage_ = 0;
  uint64_t abandoned_lineage_ = 0;
  bool finished_ = false;
  std::deque<uint32_t> base_checksums_;  // The last is that of version_.
  std::optional<uint32_t> first_base_checksum_;

  std::unique_ptr<ShardSet> shards_;
  bool weights_on_shards_ = false;
  // The last version whose base checksum the shards have given, and that.
  std::optional<std::pair<uint64_t, uint32_t>> base_on_shards_;
  absl::Status trouble_with_shards_;

  // Of the present weights, once someone has asked.
  std::optional<uint32_t> checksum_;
  std::weak_ptr<const std::string> snapshot_;
  uint32_t snapshot_digest_ = 0;
  // One snapshot at a time fits in the memory that the ledger has set aside.
  std::weak_ptr<const std::string> prepaid_snapshot_;

  uint64_t rounds_since_checkpoint_ = 0;
  uint64_t bytes_since_checkpoint_ = 0;
};

}  // namespace gradwire::server
