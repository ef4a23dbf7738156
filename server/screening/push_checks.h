// What the server finds out about a push before it counts, from the whole or from its slices.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "server/screening/disagreement.h"
#include "server/screening/guard.h"

namespace gradwire::server {

struct ScreenedPush {
  PushNorms squared_norms;
  Sketch sketch = Sketch(kSketchSize);
};

// Refuses tensors that are out of range, or denser than the recipe allows. They may be slices.
absl::Status CheckPushedTensors(std::span<const CompressedTensor> tensors,
                                const ExchangeSpec& whole, uint64_t base_version);

}  // namespace gradwire::server
