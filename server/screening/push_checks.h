// What the server checks of a push before it counts, from the whole or from its slices.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "common/codec/compressed_tensor.h"
#include "gradwire/exchange.h"

namespace gradwire::server {

// Refuses tensors that are out of range, or denser than the recipe allows. They may be slices.
absl::Status CheckPushedTensors(std::span<const CompressedTensor> tensors,
                                const ExchangeSpec& whole, uint64_t base_version);

}  // namespace gradwire::server
