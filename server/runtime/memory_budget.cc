#include "server/runtime/memory_budget.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::server {

absl::Status MemoryBudget::Refusal(uint64_t bytes) const {
  return OverLimit("the server needs ", bytes, " bytes for this and already holds ", used_bytes(),
                   "; its ", flag_, " is ", limit_bytes_);
}

absl::Status MemoryBudget::Take(uint64_t bytes) {
  if (bytes > limit_bytes_) return Refusal(bytes);
  while (true) {
    for (uint64_t used = used_bytes_; bytes <= limit_bytes_ - used;) {
      if (used_bytes_.compare_exchange_weak(used, used + bytes)) return absl::OkStatus();
    }
    const Reclaimed reclaimed = reclaim_ ? reclaim_(*this) : Reclaimed::kNothing;
    if (reclaimed == Reclaimed::kNothing) return Refusal(bytes);
    if (reclaimed == Reclaimed::kNothingYet)
      return absl::UnavailableError(Refusal(bytes).message());
  }
}

absl::StatusOr<MemoryBudget::Reservation> MemoryBudget::Reserve(uint64_t bytes) {
  // Nothing is moved out of memory for what could never fit.
  if (whole_ != nullptr && bytes <= limit_bytes_ && bytes > whole_->limit_bytes_)
    return whole_->Refusal(bytes);
  ABSL_RETURN_IF_ERROR(Take(bytes));
  if (absl::Status taken = whole_ != nullptr ? whole_->Take(bytes) : absl::OkStatus();
      !taken.ok()) {
    used_bytes_ -= bytes;
    return taken;
  }
  return Reservation(this, {bytes});
}

void MemoryBudget::Merge(Reservation part, Reservation& whole) {
  if (!whole) {
    whole = std::move(part);
  } else if (part) {
    whole.get_deleter().bytes += std::exchange(part.get_deleter().bytes, 0);
  }
}

void MemoryBudget::Shrink(Reservation& reservation, uint64_t bytes) {
  uint64_t& held = reservation.get_deleter().bytes;
  if (reservation && held > bytes) reservation->Give(std::exchange(held, bytes) - bytes);
}

void MemoryBudget::Give(uint64_t bytes) {
  used_bytes_ -= bytes;
  if (whole_ != nullptr) whole_->used_bytes_ -= bytes;
}

}  // namespace gradwire::server
