#include "worker/client/exchange/model_mirror.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/status/status_macros.h"

namespace gradwire::client {

std::vector<MutableTensorView> ViewsOf(std::span<const Slot> slots) {
  std::vector<MutableTensorView> views;
  views.reserve(slots.size());
  for (const Slot& slot : slots) views.push_back(slot.values);
  return views;
}

std::vector<TensorUpdate> ModelMirror::UpdatesOf(std::span<const Slot> model, bool rewind) const {
  std::vector<TensorUpdate> updates(model.size());
  for (size_t i = 0; i < model.size(); ++i) {
    const Slot& slot = model[i];
    if (!slot.present) continue;
    Update update = weights_ ? weights_->ChangeOf(i, slot.values) : Update{slot.values};
    if (rewind) update.writable = slot.values;
    if (slot.gradient) update = {*slot.gradient, {}, -slot.rate};
    updates[i] = {update, slot.rate};
  }
  return updates;
}

bool ModelMirror::CanRewind(std::span<const Slot> model) const {
  std::vector<std::pair<uintptr_t, size_t>> extents;
  for (const Slot& slot : model) {
    const std::string_view bytes = TensorView(slot.values).bytes();
    if (!bytes.empty()) extents.emplace_back(std::bit_cast<uintptr_t>(bytes.data()), bytes.size());
  }
  std::ranges::sort(extents);
  const auto meet = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  return weights_ && std::ranges::adjacent_find(extents, meet) == extents.end();
}

bool ModelMirror::CanFuse(std::span<const Slot> model, uint64_t turn) const {
  if (!CanRewind(model)) return false;
  for (size_t i = 0; i < model.size(); ++i) {
    if (model[i].gradient && !weights_->Resembles(i, model[i].values, turn)) return false;
  }
  return true;
}

ModelMirror::Writer::Writer(ModelMirror& mirror, const ModelStore& store, const Layout& layout,
                            std::span<const Slot> model, ModelState state)
    : mirror_(mirror), store_(store), layout_(layout), model_(ViewsOf(model)), state_(state) {}

std::vector<MutableTensorView> ModelMirror::Writer::Writable() const {
  std::vector<MutableTensorView> views = model_;
  for (size_t i = 0; i < views.size(); ++i) {
    if (store_.leaves_alone(i)) views[i].size = 0;
  }
  return views;
}

void ModelMirror::Writer::SetLocalStepsAside() {
  if (state_ != ModelState::kLocalSteps || !local_steps_.empty()) return;
  local_steps_.resize(model_.size());
  for (size_t i = 0; i < model_.size(); ++i) {
    if (layout_[i].role == Role::kBuffer) continue;
    local_steps_[i] = Tensor(model_[i].size, HeldAs(model_[i].dtype));
    mirror_.weights_->ChangeOf(i, model_[i]).CopyTo(local_steps_[i].mutable_view());
  }
}

void ModelMirror::Writer::Apply(std::span<const CompressedTensor> result) {
  SetLocalStepsAside();
  mirror_.weights_->Apply(result);
  for (size_t i = 0; i < local_steps_.size(); ++i) {
    if (result[i].replaces)
      local_steps_[i] = Tensor(local_steps_[i].size(), local_steps_[i].view().dtype);
  }
  if (state_ == ModelState::kPublished) mirror_.weights_->CopyChanged(result, Writable());
}

absl::Status ModelMirror::Writer::Replace(std::string_view snapshot) {
  ABSL_ASSIGN_OR_RETURN(Weights weights, Weights::Decode(layout_, snapshot));
  SetLocalStepsAside();
  mirror_.weights_ = std::move(weights);
  if (state_ != ModelState::kLocalSteps) state_ = ModelState::kUnknown;
  return absl::OkStatus();
}

ModelState ModelMirror::Writer::Finish() {
  const Weights& weights = *mirror_.weights_;
  if (state_ == ModelState::kUnknown) weights.CopyTo(Writable());
  for (size_t i = 0; i < local_steps_.size(); ++i) {
    if (layout_[i].role == Role::kBuffer || store_.leaves_alone(i)) continue;
    AddTo({model_[i].size, DenseForm{weights.tensor(i), nullptr}}, 1,
          local_steps_[i].mutable_view());
    Convert(local_steps_[i].view(), model_[i]);
  }
  return state_ == ModelState::kUnknown ? ModelState::kPublished : state_;
}

}  // namespace gradwire::client
