#include "proto/serving/mailbox.h"

#include "absl/status/status_macros.h"
#include "common/io/errors.h"
#include "proto/convert.h"

namespace gradwire {

absl::StatusOr<uint64_t> MaxLetterBytes(const v1::Letter& letter) {
  if (!letter.failure().empty()) return 0;
  Layout layout = {{"values", {letter.shape().begin(), letter.shape().end()}}};
  ABSL_RETURN_IF_ERROR(ValidateShape(layout[0].shape));
  ABSL_ASSIGN_OR_RETURN(layout[0].dtype, FromProto(letter.dtype()));
  return MaxPayloadBytes(layout);
}

void Mailbox::Put(Pair pair, const Parcel& parcel, std::function<void()> confirmed) {
  std::function<void(const Parcel&)> receive;
  bool repeat = false;
  {
    const absl::MutexLock lock(mutex_);
    Pigeonhole& hole = holes_[pair];
    repeat =
        parcel.stamp() <= hole.received || (hole.parcel && parcel.stamp() < hole.parcel->stamp());
    if (!repeat) {
      hole.parcel = parcel;
      hole.confirmed.swap(confirmed);
      receive.swap(hole.receive);
    }
  }
  if (repeat) confirmed();
  if (receive) receive(parcel);
}

void Mailbox::Await(Pair pair, std::function<void(const Parcel&)> receive) {
  std::optional<Parcel> parcel;
  {
    const absl::MutexLock lock(mutex_);
    Pigeonhole& hole = holes_[pair];
    parcel = hole.parcel;
    if (!parcel) hole.receive.swap(receive);
  }
  if (parcel) receive(*parcel);
}

void Mailbox::Confirm(Pair pair, Stamp stamp) {
  std::function<void()> confirmed;
  {
    const absl::MutexLock lock(mutex_);
    Pigeonhole& hole = holes_[pair];
    hole.received = std::max(hole.received, stamp);
    if (!hole.parcel || hole.parcel->stamp() > hole.received) return;
    hole.parcel.reset();
    confirmed.swap(hole.confirmed);
  }
  confirmed();
}

void Mailbox::Clear() {
  std::map<Pair, Pigeonhole> holes;
  const absl::MutexLock lock(mutex_);
  holes.swap(holes_);
}

}  // namespace gradwire
