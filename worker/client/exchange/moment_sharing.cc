#include "worker/client/exchange/moment_sharing.h"

#include <algorithm>
#include <utility>

#include "common/round/correction.h"

namespace gradwire::client {

MomentSharing::MomentSharing(const ExchangeSpec& spec) {
  const size_t bytes = MomentBytes(spec.layout);
  if (spec.recipe.rule != Rule::kAutoSgd && bytes <= kMaxMomentBytes) bytes_ = bytes;
}

void MomentSharing::AddTo(v1::Push& head, uint64_t steps, size_t payload_bytes) {
  constexpr uint64_t kLeastSteps = 32;
  if (!possible() || head.last()) return;
  if (state_.stage() == State::STAGE_GIVEN) {
    head.set_moments(std::exchange(*state_.mutable_own(), {}));
    state_.clear_stage();
    state_.clear_saved_bytes();
    state_.clear_steps();
    return;
  }
  const double earned =
      static_cast<double>(payload_bytes) * kShareOfMoments / (1 - kShareOfMoments);
  state_.set_saved_bytes(std::min(state_.saved_bytes() + earned, static_cast<double>(bytes_)));
  state_.set_steps(state_.steps() + steps);
  head.set_offers_moments(!saving() && !wanted() &&
                          (state_.steps() >= kLeastSteps || !has_shared()));
}

void MomentSharing::Heed(const v1::Balance& balance) {
  if (!possible()) return;
  if (balance.wants_moments() && !saving() && state_.stage() == State::STAGE_UNSPECIFIED)
    state_.set_stage(State::STAGE_WANTED);
  if (balance.moments().empty()) return;
  state_.set_shared(balance.moments());
  state_.set_has_shared(true);
}

MomentNews MomentSharing::TakeNews() {
  return {wanted(), DecodeMoments(std::exchange(*state_.mutable_shared(), {}))};
}

void MomentSharing::Give(std::span<const float> factors) {
  if (!wanted()) return;
  state_.set_own(EncodeMoments(factors));
  const bool usable = !factors.empty() && state_.own().size() <= bytes_;
  state_.set_stage(usable ? State::STAGE_GIVEN : State::STAGE_NEVER);
  if (!usable) state_.clear_saved_bytes();
}

}  // namespace gradwire::client
