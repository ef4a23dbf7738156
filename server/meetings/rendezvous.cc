#include "server/meetings/rendezvous.h"

#include <utility>

#include "common/base/errors.h"
#include "proto/convert.h"
#include "server/jobs/quorum.h"

namespace gradwire::server {
namespace {

absl::Duration WaitOf(const v1::MeetRequest& request) {
  return absl::Seconds(request.wait_seconds() > 0 ? request.wait_seconds() : 0);
}

v1::MeetResponse FailedMeeting(const absl::Status& status) {
  v1::MeetResponse response;
  *response.mutable_failure() = ToProto(status);
  return response;
}

}  // namespace

Rendezvous::Rendezvous(const Membership& membership, size_t world_size, Conclude conclude)
    : membership_(membership), conclude_(std::move(conclude)), places_(world_size) {}

bool Rendezvous::MissedLastOutcome(const Place& place) const {
  const uint64_t known = place.arrival->request.known();
  return known != 0 ? known + 1 == last_.number()
                    : last_.number() != 0 && place.arrival->attempt == place.last_attempt;
}

void Rendezvous::Answer(Place& place, const v1::MeetResponse& response) {
  --arrived_;
  std::exchange(place.arrival, std::nullopt)->answer(response);
}

void Rendezvous::Restore(const v1::MeetResponse& previous) {
  if (previous.number() <= last_.number()) return;
  last_ = previous;
  for (Place& place : places_) {
    if (place.arrival && MissedLastOutcome(place)) Answer(place, last_);
  }
}

void Rendezvous::Arrive(uint32_t rank, Arrival arrival, absl::Time now) {
  Place& place = places_[rank];
  if (!place.arrival) ++arrived_;
  place.deadline = now + WaitOf(arrival.request);
  place.arrival = std::move(arrival);
  if (MissedLastOutcome(place)) {
    Answer(place, last_);
  } else if (arrived_ == places_.size()) {
    Finish();
  }
}

void Rendezvous::Withdraw(uint32_t rank, const void* stream) {
  Place& place = places_[rank];
  if (!place.arrival || place.arrival->stream != stream) return;
  place.arrival.reset();
  --arrived_;
}

absl::Status Rendezvous::BroughtFailure() const {
  for (size_t rank = 0; rank < places_.size(); ++rank) {
    const std::optional<Arrival>& arrival = places_[rank].arrival;
    if (arrival && arrival->request.has_failure()) {
      return InContext(absl::StrCat("rank ", rank), FromProto(arrival->request.failure()));
    }
  }
  return absl::OkStatus();
}

void Rendezvous::Finish() {
  absl::StatusOr<v1::MeetResponse> outcome;
  if (const absl::Status brought = BroughtFailure(); brought.ok()) {
    std::vector<v1::MeetRequest> requests;
    for (Place& place : places_) requests.push_back(std::move(place.arrival->request));
    outcome = conclude_(requests);
  } else {
    outcome = brought;
  }
  const uint64_t number = last_.number() + 1;
  last_ = outcome.ok() ? *std::move(outcome) : FailedMeeting(outcome.status());
  last_.set_number(number);
  for (Place& place : places_) {
    place.last_attempt = place.arrival->attempt;
    Answer(place, last_);
  }
}

std::vector<uint32_t> Rendezvous::Missing() const {
  std::vector<uint32_t> missing;
  for (uint32_t rank = 0; waiting() && rank < places_.size(); ++rank) {
    if (!places_[rank].arrival) missing.push_back(rank);
  }
  return missing;
}

void Rendezvous::Poll(absl::Time now) {
  if (membership_.ActivityOf(Missing(), now).busy) {
    for (Place& place : places_) {
      if (place.arrival) place.deadline = now + WaitOf(place.arrival->request);
    }
    return;
  }
  const auto overdue = [now](const Place& place) { return place.arrival && now >= place.deadline; };
  if (!waiting() || std::ranges::none_of(places_, overdue)) return;
  std::vector<RankState> ranks;
  for (Presence presence : membership_.Presences(now)) ranks.push_back({presence});
  absl::Status status = BroughtFailure();
  status.Update(
      absl::DeadlineExceededError("timed out waiting for " + DescribeRanks(Missing(), ranks)));
  const v1::MeetResponse response = FailedMeeting(status);
  for (Place& place : places_) {
    if (place.arrival) Answer(place, response);
  }
}

}  // namespace gradwire::server
