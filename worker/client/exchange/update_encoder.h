// From a worker's updates to a push's payload, with what that leaves behind: residual and momentum.
#pragma once

#include <optional>
#include <span>

#include "common/codec/payload.h"
#include "common/round/uplink.h"
#include "gradwire/exchange.h"
#include "gradwire/v1/jobs.pb.h"

namespace gradwire::client {

// Not thread-safe.
class UpdateEncoder {
 public:
  // Requires a valid spec with a layout.
  UpdateEncoder(const ExchangeSpec& spec, const v1::Join& join);

  // `round` gives the stage of warm-up. An error IsBadUpdate, and changes nothing.
  absl::StatusOr<SharedBytes> Encode(std::span<const TensorUpdate> updates, uint64_t round,
                                     const StepOptions& options);
  bool sparse() const { return MethodOf(spec_.recipe.uplink).sparse(); }

  // Returns to the residual what a push held, when its round went on without it. If the round was
  // `skipped` and the last Encode asked for that, undoes that Encode instead.
  absl::Status TakeBack(const SharedBytes& payload, bool skipped = false);

  const CompressorState& state() const { return uplink_.state(); }
  CompressorState& state() { return uplink_.state(); }
  CompressorState EmptyState() const { return {spec_.layout, spec_.recipe.uplink}; }
  void SetState(CompressorState state);

 private:
  const ExchangeSpec spec_;
  const uint32_t rank_;
  Uplink uplink_;
  std::optional<CompressorState> undo_;
};

// The payload of "no gradient" for every tensor.
SharedBytes EncodeNothing(const Layout& layout);

}  // namespace gradwire::client
