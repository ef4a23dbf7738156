#include "common/rpc/mailbox.h"

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "proto/convert.h"

namespace gradwire {

absl::StatusOr<uint64_t> MaxLetterBytes(const v1::Letter& letter) {
  if (!letter.failure().empty()) return 0;
  Layout layout = {{"values", {letter.shape().begin(), letter.shape().end()}}};
  ABSL_RETURN_IF_ERROR(ValidateShape(layout[0].shape));
  ABSL_ASSIGN_OR_RETURN(layout[0].dtype, FromProto(letter.dtype()));
  return MaxPayloadBytes(layout);
}

void Mailbox::Put(Pair pair, const PeerMessage& message, std::function<void()> confirmed) {
  std::function<void(const PeerMessage&)> receive;
  bool repeat = false;
  {
    const absl::MutexLock lock(mutex_);
    Channel& channel = channels_[pair];
    repeat = message.stamp() <= channel.received ||
             (channel.message && message.stamp() < channel.message->stamp());
    if (!repeat) {
      channel.message = message;
      channel.confirmed.swap(confirmed);
      receive.swap(channel.receive);
    }
  }
  if (repeat) confirmed();
  if (receive) receive(message);
}

void Mailbox::Await(Pair pair, std::function<void(const PeerMessage&)> receive) {
  std::optional<PeerMessage> message;
  {
    const absl::MutexLock lock(mutex_);
    Channel& channel = channels_[pair];
    message = channel.message;
    if (!message) channel.receive.swap(receive);
  }
  if (message) receive(*message);
}

void Mailbox::Confirm(Pair pair, Stamp stamp) {
  std::function<void()> confirmed;
  {
    const absl::MutexLock lock(mutex_);
    Channel& channel = channels_[pair];
    channel.received = std::max(channel.received, stamp);
    if (!channel.message || channel.message->stamp() > channel.received) return;
    channel.message.reset();
    confirmed.swap(channel.confirmed);
  }
  confirmed();
}

void Mailbox::Clear() {
  std::map<Pair, Channel> channels;
  const absl::MutexLock lock(mutex_);
  channels.swap(channels_);
}

}  // namespace gradwire
