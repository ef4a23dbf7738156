// Checks whole pushes, holds those of the open round, and combines them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/rpc/chunks.h"
#include "server/exchange/guard.h"
#include "server/exchange/ledger.h"
#include "server/runtime/limits.h"

namespace gradwire::server {

struct DecodedPush {
  v1::Push head;
  Layout layout = {};  // Only if the exchange has none.
  std::vector<CompressedTensor> tensors = {};
  MemoryBudget::Reservation memory = {};
  uint64_t incarnation = 0;  // Of the process that sent it.
  absl::Time arrived = absl::InfinitePast();
  PushNorms norms = {};  // Only under a guard.
};

// Not thread-safe.
class Aggregator {
 public:
  // The arguments outlive it.
  Aggregator(const ExchangeSpec& spec, const Limits& limits, MemoryBudget& memory,
             JobMetrics& metrics)
      : spec_(spec), limits_(limits), memory_(memory), metrics_(metrics) {}

  // Refuses a payload that is damaged, out of range, or denser than the recipe allows.
  absl::StatusOr<DecodedPush> Decode(Whole<v1::RunRequest> request) const;

  absl::Status Add(uint32_t rank, DecodedPush push);
  // Says whether the rank had a push.
  bool Remove(uint32_t rank);
  // Empties it for the next round.
  void Clear();
  const std::map<uint32_t, DecodedPush>& pushes() const { return pushes_; }
  bool asked_to_skip() const { return skips_ > 0; }
  // Whether every push is its worker's last.
  bool all_last() const;

  // The ranks whose model checksum is not that of most, each with a rank that has that.
  std::map<uint32_t, uint32_t> Dissenters() const;
  // Why the round is to change nothing, if it is.
  std::optional<std::string> SkipReason() const;
  // Requires a push, no dissenters and no skip reason. The result may point into the pushes.
  // `marks` are the ledger's.
  RoundInput Combine(const std::map<uint32_t, stored::v1::Mark>& marks) const;

 private:
  absl::Status CheckTensors(const DecodedPush& push) const;
  AutoRound PlanResult(size_t contributors) const;

  const ExchangeSpec& spec_;
  const Limits& limits_;
  MemoryBudget& memory_;
  JobMetrics& metrics_;
  std::map<uint32_t, DecodedPush> pushes_;
  size_t skips_ = 0;
  std::set<uint64_t> last_incarnations_;  // Of the last round's pushes that had a model checksum.
  MemoryBudget::Reservation working_memory_;  // Only if the exchange has no layout.
};

}  // namespace gradwire::server
