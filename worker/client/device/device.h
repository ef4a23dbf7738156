// A place where a model lies that this process cannot address: an accelerator, or the processes of
// a site that each hold a shard. It carries out a few operations on matrices, and knows nothing of
// rounds.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/round/vectors.h"
#include "common/tensor/tensor.h"

namespace gradwire::client {

// The entries of a flat tensor that one process holds. Of several with the same, one answers.
struct Span {
  size_t begin = 0;
  size_t size = 0;
  bool answers = true;
};

struct Geometry {
  std::vector<int> kinds;                // By tensor. Those of a kind have one type and device.
  std::vector<std::vector<Span>> spans;  // By process, and then by tensor.
  bool sharded = false;  // Whether the processes save their own parts of a checkpoint.
  bool offload = false;  // Whether the vectors rest on the host, to spare the device's memory.
};

// An operation works on some rows of a piece; see pieces.h. `to` is its vector, `from` the first of
// its terms, and an index counts the entries of the whole piece. An answer is as raw bytes.
enum class Operation : uint8_t {
  kArrange,     // Makes the piece of the tensors `indices`, `count` wide, and drops any later ones.
  kCreate,      // Gives the whole piece the vector, as zeros,
  kDrop,        // or takes it away.
  kZero,        // to = 0
  kCopy,        // to = from
  kAccumulate,  // to = decay * to + from
  kAdd,         // to[indices] += values. Without indices, they are whole rows.
  kPut,         // to[indices] = values, likewise.
  kSetAnchor,   // anchor = published + terms, and then anchor[indices] += values.
  kRestore,     // Takes `to` from the checkpoint that is being loaded.
  // The rest have an answer.
  kRead,    // The columns from indices[0] up to indices[1].
  kGather,  // to[indices]
  kPeak,    // Each row's largest magnitude.
  kNorm,    // Each row's norm, as float64.
  kSelect,  // The columns of the `count` first in each row, as SelectExactly orders; their values.
};

struct Order {
  struct Entries {
    std::vector<int64_t> indices = {};
    std::string values = {};
  };

  Operation operation;
  size_t piece = 0;
  size_t first_row = 0;
  size_t end_row = 0;
  Vector to = Vector::kModel;
  DType dtype = DType::kFloat32;  // Of `to`, and of the values.
  std::vector<Term> terms = {};
  float decay = 1;
  size_t count = 0;
  std::vector<Entries> entries = {};  // Empty, or by process.
};

// The model minus the published weights, which are first rounded to its type. Like kChange, it is
// computed, and of integers it is a float32 that is 1 where they differ.
inline constexpr Vector kDeparture = {"departure", true};

class Device {
 public:
  virtual ~Device() = default;

  virtual const Geometry& geometry() const = 0;
  // Gives each process's answers, one after another. A process gives none for a piece of which it
  // does not answer. It is called on the user's thread only. If it throws, the exchange must not be
  // used again.
  virtual std::vector<std::string> Run(std::span<const Order> orders) = 0;
};

}  // namespace gradwire::client
