// Who holds each rank of a job, and whether they are still there.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace gradwire::server {

enum class Presence : uint8_t {
  kLive,
  kExpected,  // Not here yet, but the job only just started or was recovered.
  kSilent,    // Connected, with its lease run out.
  kLeft,
  kNeverJoined,
};

// Whether a round should wait for a rank in this state.
inline bool WorthAwaiting(Presence presence) {
  return presence == Presence::kLive || presence == Presence::kExpected;
}

// Thread-safe. Time is passed in.
class Membership {
 public:
  // Identifies one Join, so that a stream that has been superseded cannot renew or leave.
  struct Ticket {
    uint32_t rank;
    uint64_t serial;
  };

  enum class Origin : uint8_t { kNew, kRecovered };

  enum class Departure : uint8_t { kUnannounced, kAnnounced };

  Membership(size_t world_size, absl::Duration lease, Origin origin);

  // Gives `rank`, or the lowest free one. While another worker's lease on it lasts, the answer is
  // kUnavailable, as that worker may have crashed; once it has renewed the lease, kAlreadyExists.
  absl::StatusOr<Ticket> Join(std::optional<uint32_t> rank, uint64_t incarnation, absl::Time now);
  absl::Status Renew(Ticket ticket, absl::Time now);
  void Leave(Ticket ticket, Departure departure = Departure::kUnannounced);

  // Refuses a worker whose rank has since gone to another.
  absl::Status CheckHolder(uint32_t rank, uint64_t incarnation) const;

  // By rank.
  std::vector<Presence> Presences(absl::Time now) const;
  // The ranks whose holders have fallen silent, or are gone without a word.
  size_t CountLost(absl::Time now) const;

 private:
  struct Seat {
    uint64_t incarnation = 0;
    uint64_t serial = 0;
    bool connected = false;
    absl::Time expiry = absl::InfinitePast();
    // Who last asked for this seat while it was held, and whether the holder has renewed since.
    uint64_t claimant = 0;
    bool defended = false;
    bool announced_departure = false;
  };

  Presence PresenceOf(const Seat& seat, absl::Time now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<uint32_t> FreeRank(uint64_t incarnation, absl::Time now) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const absl::Duration lease_;
  const Origin origin_;
  mutable absl::Mutex mutex_;
  std::vector<Seat> seats_ ABSL_GUARDED_BY(mutex_);
  // One lease after the first Join.
  absl::Time expected_until_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
};

}  // namespace gradwire::server
