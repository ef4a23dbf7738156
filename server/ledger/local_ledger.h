// The ledger of an exchange whose tensors are in this process: all of them, or a shard's slices.
#pragma once

#include <memory>
#include <optional>

#include "common/round/weights.h"
#include "server/ledger/kept_checkpoints.h"
#include "server/ledger/ledger.h"

namespace gradwire::server {

// A shard's part of a round that its leader may yet give up.
struct PreparedRound {
  stored::v1::Round record = {};
  SharedBytes result = nullptr;
  std::string aggregate = "";
  std::string selected = "";  // Only if the result lacks some of that.
};

class LocalLedger final : public Ledger {
 public:
  // An empty one; see Ledger::Start and Ledger::Load.
  static absl::StatusOr<std::unique_ptr<LocalLedger>> Make(const LedgerContext& context,
                                                           ExchangeSpec spec);
  static absl::StatusOr<std::unique_ptr<LocalLedger>> Load(const LedgerContext& context);

  absl::Status SetFirstWeights(std::string_view payload, uint32_t rank) override;
  absl::Status Promise(uint32_t initial_checksum, uint32_t base_checksum) override;
  const PromisedWeights* promised() const override { return promised_ ? &*promised_ : nullptr; }
  absl::StatusOr<v1::SupplyResponse> Supply(const v1::SupplyRequest& request) override;
  absl::Status Publish(RoundInput input) override;
  absl::Status Skip(const std::string& reason) override {
    return Follow({SkipRecord(reason), Share("")});
  }
  std::optional<uint32_t> Checksum() override;
  absl::StatusOr<std::optional<WeightsSnapshot>> Snapshot() override;
  std::vector<v1::RoundRange> KeptRounds() const override;
  absl::StatusOr<WeightsSnapshot> SnapshotAt(uint64_t round) override;

  // For a shard, whose leader selects. A tensor of `selected` is absent where it has not.
  const Weights* weights() const { return weights_ ? &*weights_ : nullptr; }
  Downlink& downlink() { return downlink_; }
  absl::StatusOr<PreparedRound> Prepare(std::span<const CompressedTensor> aggregate,
                                        std::vector<CompressedTensor> selected, Factors factors,
                                        Coding coding) const;
  absl::Status Follow(PreparedRound round);

 private:
  LocalLedger(const LedgerContext& context, ExchangeSpec spec, MemoryBudget::Reservation memory);

  std::string EncodeWeights() const override { return weights_ ? weights_->Encode() : ""; }
  std::vector<std::string_view> DownlinkParts() const override { return downlink_.Parts(); }
  absl::Status RestoreTensors(const stored::v1::Exchange& record, std::string_view weights,
                              Log::Parts downlink) override;
  absl::Status Replay(stored::v1::Round round, SharedBytes result, Log::Parts more) override {
    return Redo(std::move(round), std::move(result), more, "");
  }
  absl::Status ReturnTo(uint64_t round, uint64_t lineage) override;
  absl::StatusOr<uint64_t> ForgetAllButWeights() override;
  absl::Status ForgetEarlierRounds() override { return kept_ ? kept_->Clear() : absl::OkStatus(); }

  // Leaves out what would carry a weight beyond its type, and says whether there was any.
  absl::StatusOr<bool> MakeSafe(std::span<CompressedTensor> result, const Layout& layout) const;
  // Every round ends here, whether it is new, comes from the log or has been decided by a leader.
  // With `checks`, its record gets the weights' checksum.
  absl::Status Install(stored::v1::Round& round, const Encoded& result, bool checks);
  // For a round whose result is known. `selected` is empty where it equals that.
  absl::Status Redo(stored::v1::Round round, SharedBytes result, Log::Parts more,
                    std::string_view selected);
  absl::Status StoreAndKeep(const stored::v1::Round& round, Log::Parts more, bool replayable);

  absl::Status KeepPromise();
  // `first` are those of round 0, if the present ones are of a later round.
  absl::Status StoreFirstWeights(const std::optional<Weights>& first = std::nullopt);
  void KeepCheckpointBefore(const std::string& result);
  void KeepCheckpoint(uint64_t round, const Weights& weights);
  absl::StatusOr<Weights> WeightsAt(uint64_t round);
  void NoteNewWeights();

  std::optional<Weights> weights_;
  std::optional<PromisedWeights> promised_;
  Downlink downlink_;
  std::optional<KeptCheckpoints> kept_;

  // Of the present weights, once someone has asked.
  std::optional<uint32_t> checksum_;
  std::weak_ptr<const std::string> snapshot_;
  uint32_t snapshot_digest_ = 0;
  // One snapshot at a time fits in the memory that the ledger has set aside.
  std::weak_ptr<const std::string> prepaid_snapshot_;
};

}  // namespace gradwire::server
