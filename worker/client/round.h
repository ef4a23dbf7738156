// What goes into a round, and what comes of it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/tensor/view.h"

namespace gradwire {

// One of the caller's tensors. A round reads it and then overwrites it.
struct Slot {
  MutableTensorView values;
  // False for "no gradient". After a reduce round, whether any contributor had one.
  bool present = true;
  // The learning rate that went into the update. signsgd steps by it, and clipping divides it out.
  double rate = 1;
  // For a weights exchange that CanFuse: `values` have not been stepped, and the update is
  // -rate * gradient.
  std::optional<TensorView> gradient = std::nullopt;
};

struct StepOptions {
  uint64_t examples = 1;  // This worker's weight in a weighted mean.
  // If the round is skipped, leaves residual and momentum exactly as they were, at the cost of a
  // copy of them. Otherwise the update stays in the residual and is sent later.
  bool undo_if_skipped = false;
  int threads = 1;  // For compressing large tensors. The bytes do not depend on it.
};

struct RoundOutcome {
  uint64_t round = 0;
  // False if the round closed without this worker's push, which is then back in its residual.
  bool counted = false;
  int contributors = 0;
  // Set if some rank asked to skip the round, so that it changed nothing.
  std::optional<std::string> skip_reason = std::nullopt;
};

// What to do with saved state that comes from another job, or an earlier run of this one.
enum class OtherJob : uint8_t {
  kRefuse,
  // Keeps residual, momentum and warm-up, and offers the saved weights as the first ones.
  kCarryOver,
};

}  // namespace gradwire
