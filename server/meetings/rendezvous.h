// The wait for every rank of a job, for any service that needs all of them at once: deadlines,
// withdrawals, repeats, and naming who is missing. It knows nothing of gRPC.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradwire/v1/meetings.pb.h"
#include "server/jobs/membership.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

// Not thread-safe.
class Rendezvous {
 public:
  // Makes the outcome that all ranks get from their requests, which are in rank order.
  using Conclude =
      std::function<absl::StatusOr<v1::MeetResponse>(std::span<const v1::MeetRequest>)>;

  struct Arrival {
    const void* stream;  // Tells this arrival from a later one of the same rank.
    uint64_t attempt;
    v1::MeetRequest request;
    MemoryBudget::Reservation memory;
    std::function<void(const v1::MeetResponse&)> answer;
  };

  // `membership` must outlive it.
  Rendezvous(const Membership& membership, size_t world_size, Conclude conclude);

  // Learns from a rank an outcome that an earlier server process gave.
  void Restore(const v1::MeetResponse& previous);
  // Takes the place of any request that the rank has waiting. `rank` is in range.
  void Arrive(uint32_t rank, Arrival arrival, absl::Time now);
  void Withdraw(uint32_t rank, const void* stream);
  // Once the first deadline has passed, gives all who wait the same error. Deadlines start again
  // for as long as a missing rank is busy.
  void Poll(absl::Time now);

  bool waiting() const { return arrived_ > 0; }
  // Empty unless some rank waits.
  std::vector<uint32_t> Missing() const;

 private:
  struct Place {
    std::optional<Arrival> arrival;
    absl::Time deadline;
    uint64_t last_attempt = 0;  // That took part in the last meeting.
  };

  bool MissedLastOutcome(const Place& place) const;
  void Answer(Place& place, const v1::MeetResponse& response);
  // The failure of the lowest rank that brought one.
  absl::Status BroughtFailure() const;
  void Finish();

  const Membership& membership_;
  Conclude conclude_;
  std::vector<Place> places_;
  size_t arrived_ = 0;
  v1::MeetResponse last_;
};

}  // namespace gradwire::server
