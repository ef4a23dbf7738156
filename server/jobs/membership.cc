#include "server/jobs/membership.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::server {
namespace {

absl::Status TakenOver(uint32_t rank) {
  return absl::AbortedError(absl::StrCat("another worker has taken over rank ", rank));
}

absl::Status NoSuchRank(uint32_t rank, size_t world_size) {
  return Invalid("rank ", rank, " is out of range for a world_size of ", world_size);
}

}  // namespace

Membership::Membership(size_t world_size, absl::Duration lease, Origin origin)
    : lease_(lease), origin_(origin), seats_(world_size) {}

Presence Membership::PresenceOf(const Seat& seat, absl::Time now) const {
  if (!seat.streams.empty()) return now < seat.expiry ? Presence::kLive : Presence::kSilent;
  if (seat.incarnation != 0) return Presence::kLeft;
  return now < expected_until_ ? Presence::kExpected : Presence::kNeverJoined;
}

absl::StatusOr<uint32_t> Membership::FreeRank(uint64_t incarnation, absl::Time now) const {
  // The answer to an earlier try may have been lost.
  auto seat = std::ranges::find(seats_, incarnation, &Seat::incarnation);
  // After a recovery, an expected rank probably has a holder who is about to reconnect.
  for (Presence free :
       {Presence::kExpected, Presence::kNeverJoined, Presence::kLeft, Presence::kSilent}) {
    if (seat != seats_.end()) break;
    if (free == Presence::kExpected && origin_ == Origin::kRecovered) continue;
    for (seat = seats_.begin(); seat != seats_.end() && PresenceOf(*seat, now) != free;) ++seat;
  }
  if (seat != seats_.end()) return static_cast<uint32_t>(seat - seats_.begin());
  return absl::UnavailableError(absl::StrCat("all ", seats_.size(), " ranks are taken"));
}

absl::StatusOr<Membership::Ticket> Membership::Join(std::optional<uint32_t> rank,
                                                    uint64_t incarnation, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  if (incarnation == 0) return Invalid("the incarnation must not be 0");
  expected_until_ = std::min(expected_until_, now + lease_);
  if (!rank) {
    ABSL_ASSIGN_OR_RETURN(rank, FreeRank(incarnation, now));
  }
  if (*rank >= seats_.size()) return NoSuchRank(*rank, seats_.size());
  Seat& seat = seats_[*rank];
  if (seat.incarnation != incarnation && PresenceOf(seat, now) == Presence::kLive) {
    if (std::exchange(seat.claimant, incarnation) != incarnation) seat.defended = false;
    return absl::Status(
        seat.defended ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kUnavailable,
        absl::StrCat("another live worker holds rank ", *rank));
  }
  if (seat.incarnation != incarnation) {
    seat = {incarnation};
    busy_until_.erase(*rank);
  }
  seat.streams.insert(++last_serial_);
  seat.expiry = now + lease_;
  seat.announced_departure = false;
  return Ticket{*rank, last_serial_, incarnation};
}

absl::Status Membership::Renew(Ticket ticket, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  Seat& seat = seats_[ticket.rank];
  if (seat.incarnation != ticket.incarnation) return TakenOver(ticket.rank);
  seat.expiry = now + lease_;
  seat.defended = true;
  return absl::OkStatus();
}

void Membership::Leave(Ticket ticket, Departure departure) {
  const absl::MutexLock lock(mutex_);
  Seat& seat = seats_[ticket.rank];
  if (seat.incarnation != ticket.incarnation) return;
  seat.streams.erase(ticket.serial);
  if (departure == Departure::kUnannounced) return;
  seat.streams.clear();
  seat.announced_departure = true;
}

void Membership::Hear(uint32_t rank, uint64_t incarnation, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  if (rank < seats_.size() && seats_[rank].incarnation == incarnation)
    seats_[rank].expiry = now + lease_;
}

void Membership::NoteTransfer(uint32_t rank, absl::Time now) {
  const absl::MutexLock lock(mutex_);
  seats_[rank].last_transfer = now;
}

void Membership::SetBusyUntil(uint32_t rank, absl::Time until) {
  const absl::MutexLock lock(mutex_);
  if (until == absl::InfinitePast()) {
    busy_until_.erase(rank);
  } else {
    busy_until_[rank] = until;
  }
}

bool Membership::IsBusy(uint32_t rank, absl::Time now) const {
  const auto found = busy_until_.find(rank);
  return found != busy_until_.end() && now < found->second &&
         PresenceOf(seats_[rank], now) == Presence::kLive;
}

Membership::Activity Membership::ActivityOf(std::span<const uint32_t> ranks, absl::Time now) const {
  const absl::ReaderMutexLock lock(mutex_);
  Activity activity;
  for (uint32_t rank : ranks) {
    activity.last_transfer = std::max(activity.last_transfer, seats_[rank].last_transfer);
    activity.busy |= IsBusy(rank, now);
  }
  return activity;
}

bool Membership::OthersBusy(uint32_t rank, absl::Time now) const {
  const absl::ReaderMutexLock lock(mutex_);
  for (const auto& [other, until] : busy_until_) {
    if (other != rank && IsBusy(other, now)) return true;
  }
  return false;
}

size_t Membership::CountLost(absl::Time now) const {
  const absl::ReaderMutexLock lock(mutex_);
  size_t lost = 0;
  for (const Seat& seat : seats_) {
    const Presence presence = PresenceOf(seat, now);
    const bool gone = presence == Presence::kSilent || presence == Presence::kLeft;
    lost += gone && !seat.announced_departure ? 1 : 0;
  }
  return lost;
}

bool Membership::MayReturn(absl::Time now) const {
  const absl::ReaderMutexLock lock(mutex_);
  return std::ranges::any_of(seats_, [now](const Seat& seat) {
    return seat.incarnation != 0 && seat.streams.empty() && !seat.announced_departure &&
           now < seat.expiry;
  });
}

absl::Status Membership::CheckHolder(uint32_t rank, uint64_t incarnation) const {
  const absl::ReaderMutexLock lock(mutex_);
  if (rank >= seats_.size()) return NoSuchRank(rank, seats_.size());
  // After a recovery, a worker's other streams may come back before its heartbeats do.
  const uint64_t holder = seats_[rank].incarnation;
  return holder == 0 || holder == incarnation ? absl::OkStatus() : TakenOver(rank);
}

std::vector<Presence> Membership::Presences(absl::Time now) const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<Presence> presences;
  presences.reserve(seats_.size());
  for (const Seat& seat : seats_) presences.push_back(PresenceOf(seat, now));
  return presences;
}

}  // namespace gradwire::server
