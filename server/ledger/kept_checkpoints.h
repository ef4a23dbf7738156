// The earlier weights of an exchange, within a budget. Where the ring still has all the results
// from one checkpoint to the next, they are kept too, and every round between can be had.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/round/weights.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/config/limits.h"
#include "server/ledger/result_ring.h"
#include "server/storage/log.h"

namespace gradwire::server {

// Errors of code kInternal are the log's. Not thread-safe.
class KeptCheckpoints {
 public:
  // The references outlive it. `ring` is the exchange's.
  KeptCheckpoints(Log& log, const Limits& limits, const Layout& layout, const ResultRing& ring)
      : log_(log), limits_(limits), layout_(layout), ring_(ring) {}

  absl::Status Load();

  // Whether the weights after that round, which has just finished, should be kept.
  bool Due(uint64_t round) const;
  // Whether they must be, because the next result is about to push out of the ring what has stood
  // in for a checkpoint that was due.
  bool DueBefore(uint64_t round, size_t result_bytes) const;
  // Makes room by thinning out the older ones. Requires a round no earlier than any that it has.
  absl::Status Keep(uint64_t round, const Weights& weights);
  absl::Status DropAfter(uint64_t round);
  absl::Status Clear();

  // `version` is the newest round, which is among them.
  std::vector<v1::RoundRange> Rounds(uint64_t version) const;
  // Refuses a round that is not kept, and names those that are. Requires one before `version`.
  absl::StatusOr<Weights> WeightsAt(uint64_t round, uint64_t version);

 private:
  // The bytes of the results from the newest checkpoint to `round`, if the ring has them all.
  std::optional<uint64_t> BytesSinceNewest(uint64_t round) const;
  absl::Status Commit(stored::v1::KeptCheckpoints index, std::span<const uint64_t> spent);

  Log& log_;
  const Limits& limits_;
  const Layout& layout_;
  const ResultRing& ring_;
  stored::v1::KeptCheckpoints index_;
};

bool Contains(std::span<const v1::RoundRange> ranges, uint64_t round);
// For example "0, 100 to 235".
std::string DescribeRounds(std::span<const v1::RoundRange> ranges);

}  // namespace gradwire::server
