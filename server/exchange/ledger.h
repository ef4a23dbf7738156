// The lasting state of one exchange: what its finished rounds have made.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/round/downlink.h"
#include "common/round/weights.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/exchange/result_ring.h"
#include "server/metrics/metrics.h"
#include "server/runtime/memory_budget.h"
#include "server/storage/store.h"

namespace gradwire::server {

// What a ledger works with. All of it outlives the ledger.
struct LedgerContext {
  ExchangeKey key;
  Store& store;
  MemoryBudget& memory;
  JobMetrics& metrics;
  uint64_t max_ring_bytes;
  int threads = 1;  // For selecting from a large tensor.
};

struct CountedPush {
  uint32_t rank;
  uint32_t digest;
  PushedTensors pushed;
};

// With a persistent store, every change is durable before its call returns. After an error of code
// kInternal the memory may be ahead of the store, and the ledger must be dropped. Not thread-safe.
class Ledger {
 public:
  static absl::StatusOr<std::unique_ptr<Ledger>> Create(LedgerContext context, ExchangeSpec spec);
  // Null if the store has no such exchange.
  static absl::StatusOr<std::unique_ptr<Ledger>> Load(const LedgerContext& context);

  const ExchangeSpec& spec() const { return spec_; }
  // The number of finished rounds.
  uint64_t version() const { return version_; }
  const ResultRing& ring() const { return ring_; }
  const Downlink& downlink() const { return downlink_; }
  // The last counted push of `rank`; of round 0 if there is none.
  stored::v1::Mark MarkOf(uint32_t rank) const;

  bool needs_weights() const { return spec_.kind == ExchangeKind::kWeights && !weights_; }
  // These three require weights.
  uint32_t initial_checksum() const { return initial_checksum_; }
  uint32_t Checksum();
  // Null while slow workers are still receiving older snapshots and there is no memory for another.
  SharedBytes Snapshot();

  absl::Status SetFirstWeights(std::string_view payload);
  // Finishes the next round with `pushes`, in rank order, of tensors laid out as `layout`.
  absl::Status Publish(std::span<const CountedPush> pushes, const Layout& layout);
  // Finishes the next round without changing anything.
  absl::Status Skip(const std::string& reason);

  // Writes the whole state, which replaces the stored rounds.
  absl::Status Checkpoint();

  // The memory to set aside for aggregating a round of this layout.
  static uint64_t WorkingBytes(const Layout& layout) { return 2 * MaxPayloadBytes(layout); }

 private:
  Ledger(LedgerContext context, ExchangeSpec spec, MemoryBudget::Reservation memory);
  static absl::StatusOr<std::unique_ptr<Ledger>> Allocate(LedgerContext context, ExchangeSpec spec);
  static absl::StatusOr<std::unique_ptr<Ledger>> Restore(const LedgerContext& context,
                                                         Store::Parts parts);
  absl::Status ReplayRound(uint64_t round, Store::Parts parts);
  void ApplyToWeights(std::span<const CompressedTensor> published);
  void Record(const stored::v1::Round& round, SharedBytes payload);
  absl::Status Commit(const stored::v1::Round& round, const SharedBytes& payload,
                      std::span<const CompressedTensor> aggregate);

  LedgerContext context_;
  ExchangeSpec spec_;
  MemoryBudget::Reservation memory_;
  uint64_t version_ = 0;
  std::optional<Weights> weights_;
  uint32_t initial_checksum_ = 0;
  Downlink downlink_;
  std::map<uint32_t, stored::v1::Mark> marks_;
  ResultRing ring_;

  // Of the present weights, once someone has asked.
  std::optional<uint32_t> checksum_;
  std::weak_ptr<const std::string> snapshot_;
  // One snapshot at a time fits in the memory that the ledger has set aside.
  std::weak_ptr<const std::string> prepaid_snapshot_;

  uint64_t rounds_since_checkpoint_ = 0;
  uint64_t bytes_since_checkpoint_ = 0;
};

}  // namespace gradwire::server
