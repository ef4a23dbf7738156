// The user's model under an automatic rule: its steps go to the residual, part of that to a push,
// and the model back to its Anchor.
//
// Buffers have no anchor. A rank keeps its own until it finishes, and the published ones are a mean
// of the ranks'.
#pragma once

#include <span>
#include <vector>

#include "common/round/anchor.h"
#include "common/round/sparsity.h"
#include "worker/client/exchange/model_mirror.h"
#include "worker/client/exchange/update_encoder.h"

namespace gradwire::client {

// Between TakeSteps and CopyTo, nothing else may change weights or residual. Slots must fit the
// layout. Not thread-safe.
class ModelAnchor {
 public:
  // The arguments outlive it.
  ModelAnchor(const ModelStore& store, const Layout& layout, const ModelMirror& mirror,
              UpdateEncoder& encoder)
      : store_(store), layout_(layout), mirror_(mirror), encoder_(encoder) {}

  // Whether the tensor is a parameter that has had a gradient, on this rank or another.
  bool trains(size_t tensor) const { return !encoder_.state().feedback[tensor].residual().empty(); }
  void NoteTrained(size_t tensor);

  // An error IsBadUpdate, and changes nothing.
  absl::Status TakeSteps(std::span<const Slot> model, float residual_decay, int threads);
  // What the buffers would add to a push.
  uint64_t BufferBytes(std::span<const Slot> model) const;
  // Takes a push out of the residual.
  SharedBytes Encode(std::span<const Slot> model, Sparsity sparsity, bool with_buffers,
                     int threads);

  // `push` is the payload in flight, or null.
  absl::Status Move(const SharedBytes& push, AnchorShares shares);
  AnchorShares shares() const { return shares_; }
  // Writes the tensors that train.
  void CopyTo(std::span<const Slot> model, int threads);

  // These serve explicit settings too, under which the anchor is the published weights. They need
  // those, and values that fit the tensor.
  //
  // See Anchor::Matches.
  bool Matches(size_t tensor, TensorView values, size_t parts = 1, uint64_t part = 0);
  void CopyTensor(size_t tensor, MutableTensorView out);
  void AddToResidual(size_t tensor, TensorView change);

 private:
  Anchor AnchorOf(size_t tensor);
  const Weights& weights() const { return mirror_.weights().value(); }

  const ModelStore& store_;  // It says which tensors to leave alone.
  const Layout& layout_;
  const ModelMirror& mirror_;
  UpdateEncoder& encoder_;
  AnchorShares shares_;
  std::vector<CompressedTensor> push_;
};

}  // namespace gradwire::client
