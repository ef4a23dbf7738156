// One shard's part of an exchange, as a state machine that knows nothing of gRPC. It holds the
// slices that ranks have staged, and decides nothing: the leader says which of them count in a
// round.
//
// A round is stored as prepared, and applied once a later command shows that the leader has stored
// it too. So whoever is killed, the round has happened on all shards or on none.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/round/striping.h"
#include "common/rpc/incoming_transfer.h"
#include "gradwire/stored/v1/commands.pb.h"
#include "gradwire/v1/shards.pb.h"
#include "server/ledger/local_ledger.h"

namespace gradwire::server {

// The references outlive the slice.
struct SliceContext {
  LedgerContext ledger;
  Log& setup;
  Log& prepared;
};

// After an error of code kInternal it must be dropped. Not thread-safe.
class Slice {
 public:
  // Replaces whatever the logs hold.
  static absl::Status Install(const SliceContext& context, const stored::v1::SliceSetup& setup,
                              Log::Parts checkpoint);
  static absl::Status Drop(const SliceContext& context);
  static absl::StatusOr<std::unique_ptr<Slice>> Load(const SliceContext& context);

  // Takes a chunk of the payload that `stage` began, and says whether that is now whole.
  absl::StatusOr<bool> Stage(const v1::Stage& stage, v1::UseShardRequest chunk);
  // Ends the rank's upload, and says what has arrived.
  v1::Partial InterruptUpload(uint32_t rank);
  // The slice of a result or a snapshot, or kUnavailable if it is no longer held.
  absl::StatusOr<SharedBytes> Download(const v1::Download& download, absl::Time now);
  // Returns the packed report.
  absl::StatusOr<std::string> Obey(const stored::v1::Command& command, Log::Parts parts,
                                   absl::Time now);

  // Frees the snapshots that nobody has asked for lately.
  void Expire(absl::Time now);
  Ledger& ledger() { return *ledger_; }
  // Whether it holds a round that would be lost if it left memory.
  bool has_unstored_round() const { return prepared_ && !context_.prepared.durable(); }

 private:
  struct Staged {
    IncomingTransfer<v1::UseShardRequest> transfer;
    MemoryBudget::Reservation memory;
    // Once it is whole.
    SharedBytes payload;
    std::vector<CompressedTensor> tensors;
    bool first_weights = false;
  };
  // The round that is being made.
  struct Attempt {
    uint64_t id = 0;
    std::map<uint32_t, uint32_t> digests = {};  // Of its pushes, by rank.
    std::optional<std::vector<CompressedTensor>> aggregate = std::nullopt;
    Factors factors = {};
  };
  struct HeldSnapshot {
    SharedBytes payload;
    absl::Time last_used;
  };

  Slice(const SliceContext& context, ExchangeSpec whole, const stored::v1::SliceSetup& setup);

  const Layout& layout() const { return ledger_->spec().layout; }
  absl::Status Accept(const v1::Stage& stage, Staged& staged);
  const Staged* FindStaged(uint32_t rank, uint32_t digest) const;
  absl::Status Reach(const stored::v1::Command& command);

  // Until the round is confirmed, none of these changes the ledger.
  void Screen(const stored::v1::Command& command, stored::v1::Report& report);
  absl::Status Combine(const stored::v1::Propose& propose);
  absl::StatusOr<std::string> Propose(const stored::v1::Propose& propose);
  absl::Status Prepare(const stored::v1::Prepare& prepare, Log::Parts parts,
                       stored::v1::Report& report);

  absl::Status Look(const stored::v1::Look& look, absl::Time now, stored::v1::Report& report);
  void AddChecksums(const Weights& weights, stored::v1::Report& report) const;

  const SliceContext context_;
  const ExchangeSpec whole_;
  const Striping striping_;
  const size_t shard_;
  std::unique_ptr<LocalLedger> ledger_;
  std::map<uint32_t, Staged> staged_;
  Attempt attempt_;
  std::optional<PreparedRound> prepared_;
  std::map<uint32_t, HeldSnapshot> snapshots_;  // By digest.
};

}  // namespace gradwire::server
