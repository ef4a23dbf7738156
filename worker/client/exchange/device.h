// A place where a model lies that this process cannot address: an accelerator, or the shards of a
// site. It carries out a few elementary operations on flat tensors, and knows nothing of rounds.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "common/round/auto_rule.h"
#include "common/tensor/tensor.h"

namespace gradwire::client {

// The vectors that a device has for each tensor. The residual and the momentum are float32, and the
// others are read in the type that the tensor is held in. One that was never written is zero.
enum class Vector : uint8_t {
  kModel,
  kPublished,
  kResidual,
  kMomentum,
  kSpare,
  kAnchor,  // See Anchor. It is computed, like the next.
  kChange,  // The model minus the anchor, which is first rounded to the model's type. Of integers,
            // 1 where they differ.
};

// Ascending, or none for every entry.
using Indices = std::optional<std::vector<uint32_t>>;

struct Entries {
  Indices indices = std::nullopt;
  Tensor values = {};
};

namespace operation {

struct Copy {
  Vector to, from;
};
// to = decay * to + scale * from
struct Accumulate {
  Vector to;
  float decay;
  Vector from;
  float scale;
};
struct Clear {
  Vector vector;
};
struct Put {
  Vector to;
  Entries entries;
};
struct Add {
  Vector to;
  Entries entries;
};
struct MoveAnchor {
  AnchorShares shares;
  std::optional<Entries> push;
};
// The type that the tensor is held in from now on.
struct HoldAs {
  DType dtype;
};
// Takes the published weights, and perhaps what is unsent, from the checkpoint that is being
// loaded.
struct Restore {
  bool with_unsent;
};

// The operations below have answers. Read and ReadAt give no values for a vector that was never
// written.
struct Read {
  Vector vector;
  size_t begin, count;
};
struct ReadAt {
  Vector vector;
  std::vector<uint32_t> indices;
};
// These two give a float64 for each shard.
struct Peak {
  Vector vector;
};
struct SquaredNorm {
  Vector vector;
};
// Gives entries of the residual, among which are those that SelectExactly would.
struct Select {
  size_t count;
};

}  // namespace operation

class Device {
 public:
  struct Order {
    size_t tensor;
    std::variant<operation::Copy, operation::Accumulate, operation::Clear, operation::Put,
                 operation::Add, operation::MoveAnchor, operation::HoldAs, operation::Restore,
                 operation::Read, operation::ReadAt, operation::Peak, operation::SquaredNorm,
                 operation::Select>
        operation;
  };

  virtual ~Device() = default;

  // Whether its tensors are spread over processes, which save their own parts of a checkpoint.
  virtual bool sharded() const = 0;
  // Gives the answers of the operations that have one. It is called on the user's thread only. If
  // it throws, the exchange must not be used again.
  virtual std::vector<Entries> Run(std::span<const Order> orders) = 0;
};

}  // namespace gradwire::client
