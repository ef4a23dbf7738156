#include "worker/client/neighbors/post_office.h"

#include <algorithm>
#include <utility>

#include "absl/synchronization/notification.h"
#include "worker/client/jobs_client.h"

namespace gradwire::client {
namespace {

// Empty if the server does not answer promptly.
std::optional<std::vector<uint32_t>> LiveRanks(const Session& session) {
  const auto job = JobsClient(session.endpoint(), absl::Seconds(1)).Get(session.join().job());
  if (!job.ok()) return std::nullopt;
  return std::vector(job->live_ranks().begin(), job->live_ranks().end());
}

bool SameRanks(const topology::Mixing& a, const topology::Mixing& b) {
  const auto rank = &topology::Mixing::Source::rank;
  return a.destinations == b.destinations &&
         std::ranges::equal(a.sources, b.sources, {}, rank, rank);
}

}  // namespace

absl::StatusOr<std::unique_ptr<PostOffice>> PostOffice::Open(Session& session) {
  std::unique_ptr<PostOffice> office(new PostOffice(session));
  ABSL_ASSIGN_OR_RETURN(office->port_, PeerPort::Open(session, office->mailbox_));
  return office;
}

PostOffice::~PostOffice() {
  for (auto& [rank, collector] : collectors_) collector.Stop();
}

// Every rank has finished its steps by now, so no letter that matters is on its way.
void PostOffice::StartEpoch(uint64_t epoch, std::vector<std::string> addresses) {
  couriers_.clear();
  addresses_ = std::move(addresses);
  stamp_ = {epoch, 0};
}

absl::StatusOr<Courier*> PostOffice::CourierTo(int rank) {
  if (const auto found = couriers_.find(rank); found != couriers_.end()) return &found->second;
  const bool direct = !addresses_[rank].empty();
  Endpoint endpoint = session_.endpoint();
  if (direct) {
    ABSL_ASSIGN_OR_RETURN(endpoint,
                          Endpoint::Create(addresses_[rank], session_.options().security));
  }
  return &couriers_
              .try_emplace(rank, session_, std::move(endpoint),
                           direct ? TrafficKind::kNeighbor : TrafficKind::kRelay, rank)
              .first->second;
}

absl::Status PostOffice::TimedOut(int rank) const {
  constexpr size_t kMostNamed = 8;
  std::string text = absl::StrCat("timed out after ", session_.options().timeout_seconds,
                                  " s in neighbour average ", stamp_.second, " of job ",
                                  Quote(session_.join().job()), ", waiting for rank ", rank);
  const auto live = LiveRanks(session_);
  if (!live) absl::StrAppend(&text, "; the server does not answer");
  size_t named = 0;
  for (uint32_t other = 0; live && other < addresses_.size() && named < kMostNamed; ++other) {
    if (std::ranges::binary_search(*live, other)) continue;
    absl::StrAppend(&text, "; rank ", other, " is gone");
    ++named;
  }
  for (const auto& [receiver, courier] : couriers_) {
    if (named > 0 || courier.trouble().ok()) continue;
    absl::StrAppend(&text, "; letters to rank ", receiver, " fail: ", courier.trouble().message());
    if (!addresses_[receiver].empty()) {
      absl::StrAppend(&text, "; if ", addresses_[receiver], " cannot be reached, give rank ",
                      receiver, " the peer address \"relay\"");
    }
    break;
  }
  return absl::DeadlineExceededError(text);
}

absl::Status PostOffice::Await(int rank, Patience& patience,
                               absl::FunctionRef<bool(absl::Duration)> arrived) {
  const auto bytes_moved = [this] {
    const Stats stats = session_.meter().Read();
    return stats.up.neighbor_bytes + stats.up.relay_bytes + stats.down.neighbor_bytes +
           stats.down.relay_bytes;
  };
  // A letter that is sent again and again must not keep the wait alive for ever.
  const uint64_t letters = step_->mixing.sources.size() + step_->mixing.destinations.size();
  uint64_t renewals = 2 * letters * (step_->mine.payload->size() / kChunkBytes);
  for (uint64_t moved = bytes_moved(); !arrived(patience.Slice());) {
    if (renewals > 0 && bytes_moved() >= moved + kChunkBytes) {
      moved = bytes_moved();
      --renewals;
      patience.Renew();
    }
    if (!patience.Continue()) return patience.timed_out() ? TimedOut(rank) : patience.ended();
  }
  return absl::OkStatus();
}

absl::StatusOr<Parcel> PostOffice::Receive(int rank, Patience& patience) {
  struct Arrival {
    absl::Notification done;
    Parcel parcel;
  };
  const Mailbox::Pair pair(rank, session_.join().rank());
  const auto arrival = std::make_shared<Arrival>();
  // A letter of an earlier step is one that this rank's weights left out.
  mailbox_.Confirm(pair, {stamp_.first, stamp_.second - 1});
  mailbox_.Await(pair, [arrival](const Parcel& parcel) {
    arrival->parcel = parcel;
    arrival->done.Notify();
  });
  ABSL_RETURN_IF_ERROR(Await(rank, patience, [&](absl::Duration slice) {
    return arrival->done.WaitForNotificationWithTimeout(slice);
  }));
  mailbox_.Confirm(pair, stamp_);
  if (arrival->parcel.stamp() == stamp_) return std::move(arrival->parcel);
  Parcel missing;
  missing.letter.set_failure("it sent nothing to this rank in this step");
  return missing;
}

absl::StatusOr<std::vector<Parcel>> PostOffice::Swap(Parcel mine, const topology::Mixing& mixing) {
  if (!step_) {
    mine.letter.set_epoch(stamp_.first);
    mine.letter.set_step(++stamp_.second);
    step_ = {std::move(mine), mixing};
  } else if (*mine.payload != *step_->mine.payload || !SameRanks(mixing, step_->mixing)) {
    return Refused("neighbour average ", stamp_.second,
                   " is unfinished; call it again with the same values to finish it");
  }
  for (const topology::Mixing::Source& source : mixing.sources) {
    if (!port_) collectors_.try_emplace(source.rank, session_, mailbox_, source.rank);
  }
  Patience patience = session_.NewPatience();
  for (; step_->posted < mixing.destinations.size(); ++step_->posted) {
    const int rank = mixing.destinations[step_->posted];
    ABSL_ASSIGN_OR_RETURN(Courier* const courier, CourierTo(rank));
    ABSL_RETURN_IF_ERROR(Await(
        rank, patience, [&](absl::Duration slice) { return courier->AwaitBacklog(1, slice); }));
    courier->Post(step_->mine);
  }
  while (step_->received.size() < mixing.sources.size()) {
    ABSL_ASSIGN_OR_RETURN(Parcel parcel,
                          Receive(mixing.sources[step_->received.size()].rank, patience));
    step_->received.push_back(std::move(parcel));
  }
  return std::exchange(step_, std::nullopt)->received;
}

void PostOffice::Flush() {
  if (unfinished()) return;
  Patience patience = session_.NewPatience();
  for (const auto& [rank, courier] : couriers_) {
    while (!courier.AwaitBacklog(0, patience.Slice()) && patience.Continue()) {
      const auto live = LiveRanks(session_);
      if (live ? !std::ranges::binary_search(*live, static_cast<uint32_t>(rank))
               : !courier.trouble().ok()) {
        break;
      }
    }
  }
}

}  // namespace gradwire::client
