// The worker's copy of the published weights, and the reading and writing of the user's model.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "common/round/uplink.h"
#include "common/round/weights.h"
#include "worker/client/exchange/model_store.h"

namespace gradwire::client {

// Not thread-safe. Slots must fit the layout.
class ModelMirror {
 public:
  class Writer final : public ModelStore::Writer {
   public:
    Writer(ModelMirror& mirror, const ModelStore& store, const Layout& layout,
           std::span<const Slot> model, ModelState state);

    void Apply(std::span<const CompressedTensor> result) override;
    absl::Status Replace(std::string_view snapshot) override;
    ModelState Finish() override;

   private:
    // The model's tensors, with empty views for those that the store leaves alone.
    std::vector<MutableTensorView> Writable() const;
    void SetLocalStepsAside();

    ModelMirror& mirror_;
    const ModelStore& store_;
    const Layout& layout_;
    const std::vector<MutableTensorView> model_;
    ModelState state_;
    std::vector<Tensor> local_steps_;
  };

  // Empty until the first weights are set.
  std::optional<Weights>& weights() { return weights_; }
  const std::optional<Weights>& weights() const { return weights_; }

  // What training has changed, or the slots themselves if there are no weights. With `rewind`,
  // compressing an update puts the published weights back while both are cached.
  std::vector<TensorUpdate> UpdatesOf(std::span<const Slot> model, bool rewind) const;
  // Whether that is possible. Parameters that were tied through their data would lose their change.
  bool CanRewind(std::span<const Slot> model) const;
  // See Exchange::CanFuse. `turn` chooses the part that is compared.
  bool CanFuse(std::span<const Slot> model, uint64_t turn) const;

 private:
  std::optional<Weights> weights_;
};

std::vector<MutableTensorView> ViewsOf(std::span<const Slot> slots);

}  // namespace gradwire::client
