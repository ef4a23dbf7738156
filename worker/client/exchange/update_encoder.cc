#include "worker/client/exchange/update_encoder.h"

#include <cfloat>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::client {

UpdateEncoder::UpdateEncoder(const ExchangeSpec& spec, const v1::Join& join)
    : spec_(spec),
      rank_(join.rank()),
      uplink_(spec.layout, spec.recipe.uplink, static_cast<int>(join.policy().world_size()),
              spec.stateless() ? DBL_MAX : kMaxUpdateMagnitude) {}

absl::StatusOr<SharedBytes> UpdateEncoder::Encode(std::span<const TensorUpdate> updates,
                                                  uint64_t round, const StepOptions& options) {
  // Assigning reuses the last copy's memory, and fresh pages would cost more than the copying.
  if (options.undo_if_skipped) {
    undo_ = uplink_.state();
  } else {
    undo_.reset();
  }
  std::string payload =
      StartPayload(MethodOf(spec_.recipe.uplink).lossless() ? MaxPayloadBytes(spec_.layout) : 0);
  const absl::Status status =
      uplink_.Compress(updates, round, rank_, options.threads,
                       [&](const CompressedTensor& tensor) { AppendRecord(tensor, payload); });
  if (!status.ok()) return AsBadUpdate(status);
  return Share(std::move(payload));
}

SharedBytes EncodeNothing(const Layout& layout) {
  std::string payload = StartPayload();
  for (const TensorSpec& tensor : layout) AppendRecord({tensor.size(), AbsentForm{}}, payload);
  return Share(std::move(payload));
}

absl::Status UpdateEncoder::TakeBack(const SharedBytes& payload, bool skipped) {
  if (spec_.stateless() || !payload || payload->empty()) return absl::OkStatus();
  if (skipped && undo_) {
    SetState(std::move(*undo_));
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const auto sent, DecodePayload(payload, spec_.layout));
  uplink_.TakeBack(sent);
  return absl::OkStatus();
}

void UpdateEncoder::SetState(CompressorState state) {
  uplink_.state() = std::move(state);
  undo_.reset();
}

}  // namespace gradwire::client
