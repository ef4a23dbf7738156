// Brings workers up to date. For one that has been sent a snapshot, it keeps that snapshot until it
// has arrived, and the results since until the worker is in step, however far the ring moves on.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "server/exchange/peer.h"
#include "server/ledger/ledger.h"

namespace gradwire::server {

// The Snapshot, and its Current.
std::vector<Reply> SnapshotReplies(const WeightsSnapshot& snapshot, bool catch_up);

// Not thread-safe.
class CatchUp {
 public:
  // Who fetches: a rank, or an observer by its incarnation.
  struct Reader {
    bool observer;
    uint64_t id;
    auto operator<=>(const Reader&) const = default;
  };

  // The arguments outlive it.
  CatchUp(Ledger& ledger, MemoryBudget& memory) : ledger_(ledger), memory_(memory) {}

  // Whether the worker that sent `fetch` holds weights that results can be added to.
  bool HasBase(const v1::Fetch& fetch) const;
  // The replies, of which the last is Current; or none while there can be no snapshot.
  // `partial` is what the reader has of an earlier one.
  absl::StatusOr<std::vector<Reply>> Answer(Reader reader, const v1::Fetch& fetch,
                                            const v1::Partial& partial, absl::Time now);
  // Null if the round's result is no longer held.
  const PublishedRound* Find(uint64_t round) const;

  // Call after each round.
  void KeepLatest();
  // The reader needs nothing more.
  void Release(Reader reader);
  // Call now and then for each reader that has a stream, and Expire for the rest.
  void Touch(Reader reader, absl::Time now);
  void Expire(absl::Time now);

 private:
  struct Pin {
    std::optional<WeightsSnapshot> snapshot;
    std::optional<uint64_t> version;  // The results after this one are kept.
    absl::Time last_used;
  };

  struct KeptRound {
    PublishedRound round;
    MemoryBudget::Reservation memory;
  };

  absl::StatusOr<std::optional<WeightsSnapshot>> SnapshotFor(Reader reader,
                                                             const v1::Partial& partial);
  void Trim();

  Ledger& ledger_;
  MemoryBudget& memory_;
  std::map<Reader, Pin> pins_;
  std::deque<KeptRound> backlog_;  // Consecutive, up to the latest round.
  uint64_t backlog_bytes_ = 0;
};

}  // namespace gradwire::server
