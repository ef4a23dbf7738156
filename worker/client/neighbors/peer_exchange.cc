#include "worker/client/neighbors/peer_exchange.h"

#include <algorithm>
#include <utility>

#include "absl/synchronization/notification.h"
#include "common/rpc/jobs_client.h"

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

absl::StatusOr<std::unique_ptr<PeerExchange>> PeerExchange::Open(Session& session) {
  std::unique_ptr<PeerExchange> peers(new PeerExchange(session));
  ABSL_ASSIGN_OR_RETURN(peers->port_, PeerPort::Open(session, peers->mailbox_));
  return peers;
}

PeerExchange::~PeerExchange() {
  for (auto& [rank, receiver] : relay_receivers_) receiver.Stop();
}

// Every rank has finished its steps by now, so no letter that matters is on its way.
void PeerExchange::StartEpoch(uint64_t epoch, std::vector<std::string> addresses) {
  senders_.clear();
  addresses_ = std::move(addresses);
  stamp_ = {epoch, 0};
}

absl::StatusOr<PeerSender*> PeerExchange::SenderTo(int rank) {
  if (const auto found = senders_.find(rank); found != senders_.end()) return &found->second;
  const bool direct = !addresses_[rank].empty();
  Endpoint endpoint = session_.endpoint();
  if (direct) {
    ABSL_ASSIGN_OR_RETURN(endpoint,
                          Endpoint::Create(addresses_[rank], session_.options().security));
  }
  return &senders_
              .try_emplace(rank, session_, std::move(endpoint),
                           direct ? TrafficKind::kNeighbor : TrafficKind::kRelay, rank)
              .first->second;
}

absl::Status PeerExchange::TimedOut(int rank) const {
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
  for (const auto& [receiver, sender] : senders_) {
    if (named > 0 || sender.trouble().ok()) continue;
    absl::StrAppend(&text, "; letters to rank ", receiver, " fail: ", sender.trouble().message());
    if (!addresses_[receiver].empty()) {
      absl::StrAppend(&text, "; if ", addresses_[receiver], " cannot be reached, give rank ",
                      receiver, " the peer address \"relay\"");
    }
    break;
  }
  return absl::DeadlineExceededError(text);
}

absl::Status PeerExchange::Await(int rank, Deadline& deadline,
                                 absl::FunctionRef<bool(absl::Duration)> arrived) {
  const auto bytes_moved = [this] {
    const Stats stats = session_.meter().Read();
    return stats.up.neighbor_bytes + stats.up.relay_bytes + stats.down.neighbor_bytes +
           stats.down.relay_bytes;
  };
  // A letter that is sent again and again must not keep the wait alive for ever.
  const uint64_t letters = step_->mixing.sources.size() + step_->mixing.destinations.size();
  uint64_t renewals = 2 * letters * (step_->mine.payload->size() / kChunkBytes);
  for (uint64_t moved = bytes_moved(); !arrived(deadline.Slice());) {
    if (renewals > 0 && bytes_moved() >= moved + kChunkBytes) {
      moved = bytes_moved();
      --renewals;
      deadline.Renew();
    }
    if (!deadline.Continue()) return deadline.timed_out() ? TimedOut(rank) : deadline.ended();
  }
  return absl::OkStatus();
}

absl::StatusOr<PeerMessage> PeerExchange::Receive(int rank, Deadline& deadline) {
  struct Arrival {
    absl::Notification done;
    PeerMessage message;
  };
  const Mailbox::Pair pair(rank, session_.join().rank());
  const auto arrival = std::make_shared<Arrival>();
  // A letter of an earlier step is one that this rank's weights left out.
  mailbox_.Confirm(pair, {stamp_.first, stamp_.second - 1});
  mailbox_.Await(pair, [arrival](const PeerMessage& message) {
    arrival->message = message;
    arrival->done.Notify();
  });
  ABSL_RETURN_IF_ERROR(Await(rank, deadline, [&](absl::Duration slice) {
    return arrival->done.WaitForNotificationWithTimeout(slice);
  }));
  mailbox_.Confirm(pair, stamp_);
  if (arrival->message.stamp() == stamp_) return std::move(arrival->message);
  PeerMessage missing;
  missing.letter.set_failure("it sent nothing to this rank in this step");
  return missing;
}

absl::StatusOr<std::vector<PeerMessage>> PeerExchange::Swap(PeerMessage mine,
                                                            const topology::Mixing& mixing) {
  if (!step_) {
    mine.letter.set_epoch(stamp_.first);
    mine.letter.set_step(++stamp_.second);
    step_ = {std::move(mine), mixing};
  } else if (*mine.payload != *step_->mine.payload || !SameRanks(mixing, step_->mixing)) {
    return Refused("neighbour average ", stamp_.second,
                   " is unfinished; call it again with the same values to finish it");
  }
  for (const topology::Mixing::Source& source : mixing.sources) {
    if (!port_) relay_receivers_.try_emplace(source.rank, session_, mailbox_, source.rank);
  }
  Deadline deadline = session_.NewDeadline([] { return "waiting for the neighbours' values"; });
  session_.ExcuseBusyRanks(deadline);
  for (; step_->posted < mixing.destinations.size(); ++step_->posted) {
    const int rank = mixing.destinations[step_->posted];
    ABSL_ASSIGN_OR_RETURN(PeerSender* const sender, SenderTo(rank));
    ABSL_RETURN_IF_ERROR(Await(
        rank, deadline, [&](absl::Duration slice) { return sender->AwaitBacklog(1, slice); }));
    sender->Post(step_->mine);
  }
  while (step_->received.size() < mixing.sources.size()) {
    ABSL_ASSIGN_OR_RETURN(PeerMessage message,
                          Receive(mixing.sources[step_->received.size()].rank, deadline));
    step_->received.push_back(std::move(message));
  }
  return std::exchange(step_, std::nullopt)->received;
}

void PeerExchange::Flush() {
  if (unfinished()) return;
  Deadline deadline =
      session_.NewDeadline([] { return "sending the last values to the neighbours"; });
  for (const auto& [rank, sender] : senders_) {
    while (!sender.AwaitBacklog(0, deadline.Slice()) && deadline.Continue()) {
      const auto live = LiveRanks(session_);
      if (live ? !std::ranges::binary_search(*live, static_cast<uint32_t>(rank))
               : !sender.trouble().ok()) {
        break;
      }
    }
  }
}

}  // namespace gradwire::client
