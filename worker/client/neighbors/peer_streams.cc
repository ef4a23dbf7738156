#include "worker/client/neighbors/peer_streams.h"

#include <utility>

#include "absl/synchronization/notification.h"
#include "gradwire/tensor.h"

namespace gradwire::client {
namespace {

v1::Link LinkOf(const Session& session, uint32_t sender, uint32_t receiver) {
  v1::Link link;
  link.set_job(session.join().job());
  link.set_generation(session.join().generation());
  link.set_sender(sender);
  link.set_receiver(receiver);
  return link;
}

}  // namespace

PeerSender::PeerSender(Session& session, Endpoint endpoint, TrafficKind kind, uint32_t receiver)
    : session_(session),
      endpoint_(std::move(endpoint)),
      kind_(kind),
      receiver_(receiver),
      thread_([this] { Work(); }) {}

PeerSender::~PeerSender() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void PeerSender::Post(PeerMessage message) {
  const absl::MutexLock lock(mutex_);
  backlog_.push_back(std::move(message));
}

bool PeerSender::AwaitBacklog(size_t count, absl::Duration slice) const {
  const auto short_enough = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return backlog_.size() <= count;
  };
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&short_enough), slice);
}

absl::Status PeerSender::trouble() const {
  const absl::MutexLock lock(mutex_);
  return trouble_;
}

absl::Status PeerSender::Deliver(const PeerMessage& message, Deadline& deadline) {
  if (!stream_) {
    stream_ = std::make_unique<CountedStream<v1::DeliverRequest, v1::DeliverResponse>>(
        endpoint_, session_.lease(), "/gradwire.v1.NeighborService/Deliver", session_.meter(),
        kind_);
    v1::DeliverRequest first;
    *first.mutable_link() = LinkOf(session_, session_.join().rank(), receiver_);
    ABSL_RETURN_IF_ERROR(stream_->Write(first, deadline));
  }
  Whole<v1::DeliverRequest> request = {{}, message.payload};
  *request.head.mutable_letter() = message.letter;
  ABSL_RETURN_IF_ERROR(stream_->Send(std::move(request), deadline));
  return stream_->Read(deadline).status();
}

// It never gives up by itself: the user's calls time out, and say what the trouble was.
void PeerSender::Work() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !backlog_.empty();
  };
  const auto check = [this] {
    const absl::MutexLock lock(mutex_);
    return stopping_ ? absl::CancelledError() : absl::OkStatus();
  };
  while (true) {
    PeerMessage message;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      if (stopping_) return;
      message = backlog_.front();
    }
    Deadline deadline(absl::InfiniteDuration(), check);
    absl::Status status;
    do {
      status = Deliver(message, deadline);
      if (!status.ok()) stream_.reset();
      const absl::MutexLock lock(mutex_);
      trouble_ = status;
      if (status.ok()) backlog_.pop_front();
    } while (!status.ok() && deadline.BackOff());
  }
}

RelayReceiver::RelayReceiver(Session& session, Mailbox& mailbox, uint32_t sender)
    : session_(session),
      mailbox_(mailbox),
      sender_(sender),
      thread_([this](const std::stop_token& stop) {
        Deadline deadline(absl::InfiniteDuration(), [&] {
          return stop.stop_requested() ? absl::CancelledError() : absl::OkStatus();
        });
        while (!Collect(deadline).ok() && deadline.BackOff()) {
        }
      }) {}

// Runs one stream until it breaks.
absl::Status RelayReceiver::Collect(Deadline& deadline) {
  constexpr uint64_t kMaxLetterBytes = 8 * kMaxTensorElements + 64;
  CountedStream<v1::CollectRequest, v1::CollectResponse> stream(
      session_.endpoint(), session_.lease(), "/gradwire.v1.NeighborService/Collect",
      session_.meter(), TrafficKind::kRelay);
  v1::CollectRequest request;
  *request.mutable_link() = LinkOf(session_, sender_, session_.join().rank());
  while (true) {
    request.set_epoch(collected_.first);
    request.set_step(collected_.second);
    // The confirmation leaves first, as this worker may end once it has the letter.
    ABSL_RETURN_IF_ERROR(stream.Write(request, deadline));
    request.clear_link();
    if (in_hand_) {
      const auto taken = std::make_shared<absl::Notification>();
      mailbox_.Put({sender_, session_.join().rank()}, std::exchange(in_hand_, std::nullopt).value(),
                   [taken] { taken->Notify(); });
      while (!taken->WaitForNotificationWithTimeout(deadline.Slice())) {
        if (!deadline.Continue()) return deadline.ended();
      }
    }
    ABSL_ASSIGN_OR_RETURN(auto letter, stream.Receive(kMaxLetterBytes, deadline));
    in_hand_ = {std::move(*letter.head.mutable_letter()), std::move(letter.payload)};
    collected_ = in_hand_->stamp();
  }
}

}  // namespace gradwire::client
