// What the LibTorch and PyTorch layers report about an optimizer and a model, and what follows from
// it. Deciding here keeps the two alike.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/training.h"

namespace gradwire::client {

// One parameter group.
struct GroupFacts {
  enum class Kind : uint8_t {
    kSgd,             // The framework's SGD itself.
    kDerivedFromSgd,  // It has SGD's settings, and may do more in its step.
    kOther,
  };

  Kind kind = Kind::kOther;
  double momentum = 0;  // The decay of any average of gradients, such as Adam's first beta.
  double dampening = 0;
  bool nesterov = false;
  double weight_decay = 0;
  bool maximize = false;
};

OptimizerMomentum MomentumOf(std::span<const GroupFacts> groups);
// Whether a step only subtracts a multiple of the gradient, so that gradwire can take it.
bool StepsPlainly(std::span<const GroupFacts> groups, bool momentum_is_replaced);

// How a tensor of the model is shared.
enum class Sharing : uint8_t {
  kCompressed,  // Its changes go through the compressor.
  kLossless,    // It travels whole.
  kFrozen,      // It is never sent or written, and all ranks must hold it alike.
  kLocal,       // It is never sent or written.
};

struct TensorFacts {
  std::string name;
  std::vector<int64_t> shape;
  // The type of its elements, as both frameworks spell it: "float32", "int8", "bool" and so on.
  std::string type;
  bool dense = true;
  bool buffer = false;
  bool persistent = true;
  bool finite = true;                            // Only needed for a buffer.
  bool held = true;                              // By the optimizer.
  bool held_by_another = false;                  // By another of gradwire's optimizers.
  std::optional<Sharing> choice = std::nullopt;  // The user's.
  // As in TensorSpec.
  std::vector<std::string> export_names = {};
  bool complex = false;
};

// Empty for a type that cannot be exchanged.
std::optional<DType> ExchangedType(std::string_view type);
Sharing SharingOf(const TensorFacts& tensor, Frozen frozen);
// For a tensor that is compressed or lossless. Refuses one that cannot be exchanged.
absl::StatusOr<TensorSpec> SpecOf(const TensorFacts& tensor, Sharing sharing);

}  // namespace gradwire::client
