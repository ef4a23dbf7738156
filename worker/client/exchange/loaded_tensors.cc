#include "worker/client/exchange/loaded_tensors.h"

#include <algorithm>
#include <cmath>

namespace gradwire::client {

std::vector<uint32_t> LoadedTensors::list() const {
  std::vector<uint32_t> list;
  list.reserve(tensors_.size());
  for (const auto& [tensor, loaded] : tensors_) list.push_back(static_cast<uint32_t>(tensor));
  return list;
}

void LoadedTensors::Hold(size_t tensor, bool rewound) {
  const auto [entry, first] = tensors_.try_emplace(tensor);
  Loaded& loaded = entry->second;
  if (!first && !loaded.stepped) return;
  // Each costs a round with the whole tensor.
  constexpr uint32_t kMostReloads = 3;
  const bool again = !first && loaded.stage != Stage::kDeclined;
  loaded = {Stage::kLoaded, rewound, again ? std::min(loaded.reloads + 1, kMostReloads) : 0};
  steps_ = 0;
}

void LoadedTensors::CountStep() {
  ++steps_;
  for (auto& [tensor, loaded] : tensors_) loaded.stepped = true;
}

void LoadedTensors::ReleaseNonFinite(ModelStore& store) {
  std::erase_if(tensors_, [&](const auto& entry) {
    const bool unseen = entry.second.stage == Stage::kLoaded || !agreed_.empty();
    return unseen && !std::isfinite(Peak(store.ReadModel(entry.first)));
  });
}

void LoadedTensors::AddTo(v1::Push& head, Encoded& encoded, ModelStore& store,
                          const Layout& layout) {
  bool replaces = false;
  for (auto& [tensor, loaded] : tensors_) {
    if (loaded.stage == Stage::kDeclined) {
      // Its change goes into a later push, so this one must not end the finishing.
      if (head.last()) head.add_loaded(static_cast<uint32_t>(tensor));
      continue;
    }
    loaded.stage = Stage::kNamed;
    const bool agreed = std::ranges::binary_search(agreed_, tensor);
    if (!agreed || loaded.reloads > 0) {
      head.add_loaded(static_cast<uint32_t>(tensor));
      head.set_steps_since_load(steps_);
    }
    if (!agreed) continue;
    encoded.tensors[tensor] = store.ReadModel(tensor);
    replaces = true;
  }
  if (!replaces) return;
  encoded = Encode(std::move(encoded.tensors), layout,
                   head.context_coding() ? Coding::kContext : Coding::kGolomb);
  head.clear_idle();
}

void LoadedTensors::Heed(const v1::Result& head, std::span<const CompressedTensor> result) {
  for (const uint32_t tensor : agreed_) {
    const auto held = tensors_.find(tensor);
    if (held == tensors_.end() || tensor >= result.size() || !result[tensor].replaces) continue;
    if (held->second.reloads-- == 0) tensors_.erase(held);
  }
  agreed_.clear();
  for (const uint32_t tensor : head.loaded()) {
    if (tensor >= result.size()) continue;
    agreed_.push_back(tensor);
    tensors_[tensor].stage = Stage::kNamed;
  }
  for (auto& [tensor, loaded] : tensors_) {
    if (head.load_declined() && loaded.stage == Stage::kNamed) loaded.stage = Stage::kDeclined;
  }
}

bool LoadedTensors::ReleaseDeclined(ModelStore& store) {
  bool changed = false;
  std::erase_if(tensors_, [&](const auto& entry) {
    const auto& [tensor, loaded] = entry;
    if (loaded.stage != Stage::kDeclined) return false;
    if (loaded.rewound) store.vectors().Copy({&tensor, 1}, Vector::kModel, Vector::kAnchor);
    changed |= !loaded.rewound;
    return true;
  });
  return changed;
}

stored::v1::Loads LoadedTensors::Save() const {
  stored::v1::Loads saved;
  for (const auto& [place, loaded] : tensors_) {
    stored::v1::Loads::Tensor& tensor = *saved.add_tensors();
    tensor.set_place(static_cast<uint32_t>(place));
    tensor.set_named(loaded.stage == Stage::kNamed);
    tensor.set_declined(loaded.stage == Stage::kDeclined);
    tensor.set_rewound(loaded.rewound);
    tensor.set_reloads(loaded.reloads);
    tensor.set_stepped(loaded.stepped);
  }
  saved.mutable_agreed()->Assign(agreed_.begin(), agreed_.end());
  saved.set_steps(empty() ? 0 : steps_);
  return saved;
}

void LoadedTensors::Load(const stored::v1::Loads& saved, size_t tensors, bool same_run) {
  Clear();
  for (const stored::v1::Loads::Tensor& tensor : saved.tensors()) {
    const Stage stage = tensor.declined() ? Stage::kDeclined
                        : tensor.named()  ? Stage::kNamed
                                          : Stage::kLoaded;
    if (tensor.place() < tensors)
      tensors_[tensor.place()] = {same_run ? stage : Stage::kLoaded, tensor.rewound(),
                                  tensor.reloads(), tensor.stepped()};
  }
  if (!same_run) return;
  agreed_.assign(saved.agreed().begin(), saved.agreed().end());
  steps_ = saved.steps();
}

}  // namespace gradwire::client
