// All that a worker holds or touches that is as large as its model, as named vectors with a part
// for each tensor. The rules of a round are written in these operations, and so hold wherever the
// model lies: in this process, on an accelerator, or in shards over the processes of a site.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/compression/method.h"
#include "gradwire/exchange.h"

namespace gradwire {

// A rule may name vectors of its own. A part that has never been written is zero, and takes no
// memory.
struct Vector {
  std::string_view name;
  bool held = false;  // Whether it has the type that weights are held in. Otherwise it is float32.

  bool operator==(const Vector& other) const { return name == other.name; }

  static const Vector kModel, kPublished, kAnchor, kChange, kResidual, kMomentum;
};

inline constexpr Vector Vector::kModel = {"model", true};
inline constexpr Vector Vector::kPublished = {"published", true};
// Where the last round left the model. It is computed from AnchorTerms, and never stored.
inline constexpr Vector Vector::kAnchor = {"anchor", true};
// What training has done since: the model minus its anchor, which is first rounded to the model's
// type. Without published weights, it is the model itself.
inline constexpr Vector Vector::kChange = {"change", true};
inline constexpr Vector Vector::kResidual = {"residual"};
inline constexpr Vector Vector::kMomentum = {"momentum"};

struct Term {
  Vector vector;
  double factor = 1;
};

// anchor = published + the sum of `terms` + push_share * push, added in that order.
struct AnchorTerms {
  std::vector<Term> terms = {};
  std::vector<CompressedTensor> push = {};  // Empty, or by tensor.
  float push_share = 0;
};

// Tensors, by their ascending places in the layout.
using Places = std::span<const size_t>;

template <typename Predicate>
std::vector<size_t> PlacesWhere(const Layout& layout, Predicate holds) {
  std::vector<size_t> places;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (holds(i)) places.push_back(i);
  }
  return places;
}

// Every implementation gives the same bits, except in SquaredNorms. A span of compressed tensors
// has one for each of the layout, and the absent ones are passed over. Not thread-safe.
class Vectors {
 public:
  virtual ~Vectors() = default;

  // Call it before other calls read or write the model, whenever the user may have changed that.
  virtual absl::Status Bind(std::span<const Slot> model) = 0;
  // No result depends on them.
  virtual void UseThreads(int /*threads*/) {}

  // For the vectors of rules.
  virtual bool Has(size_t tensor, Vector vector) const = 0;
  virtual void Create(Places places, Vector vector) = 0;
  virtual void Clear(Places places, Vector vector) = 0;
  // to += factor * tensors
  virtual void Add(Vector to, std::span<const CompressedTensor> tensors, double factor) = 0;
  // to = decay * to + addend. Where it reads kChange, it may put the model back to its anchor.
  virtual void Accumulate(Places places, Vector to, float decay, Term addend) = 0;
  // Accumulates `addend` into kResidual, and gives what a sparse method would send of that.
  virtual std::vector<CompressedTensor> Select(
      Places places, std::optional<Term> addend, const Compressor& compressor,
      absl::FunctionRef<RoundSettings(size_t tensor)> settings) = 0;

  // Overwrites all entries of a dense tensor, and those that a sparse one lists. kPublished takes
  // only a whole model.
  virtual void Put(Vector to, std::span<const CompressedTensor> tensors) = 0;
  // It rounds to the type of `to`, which is not kPublished.
  virtual void Copy(Places places, Vector to, Vector from) = 0;
  virtual void SetAnchor(AnchorTerms anchor) = 0;

  // Makes the model the published weights. Refuses one that is not finite.
  virtual absl::Status Publish() = 0;
  // As in Weights.
  virtual void Apply(std::span<const CompressedTensor> result) = 0;
  virtual uint32_t BaseChecksum() = 0;

  // Refuses a model that is not finite, or has a parameter further than `limit` from its published
  // value. The error names the tensor.
  virtual absl::Status Check(Places places, double limit) = 0;
  // Those in which the model differs from its anchor.
  virtual std::vector<size_t> Edited(Places places) = 0;
  virtual std::vector<double> SquaredNorms(Places places, Vector vector) = 0;
  // Visits the tensors in any order. An update lasts for its visit.
  virtual void Read(Places places, Vector vector,
                    absl::FunctionRef<void(size_t tensor, const Update&)> visit) = 0;
  // Some entries of a stored vector. Without an owner, they last until the vector changes.
  virtual DenseForm Stretch(size_t tensor, Vector vector, size_t begin, size_t count) = 0;
};

// Puts the tensor's name before an error.
absl::Status InTensor(const TensorSpec& tensor, const absl::Status& status);

// Checks saved float32 vectors: `count` for each tensor in turn, each of them whole or empty.
absl::Status CheckStoredVectors(std::span<const std::string_view> parts, const Layout& layout,
                                size_t count);

}  // namespace gradwire
