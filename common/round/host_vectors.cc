#include "common/round/host_vectors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/compression/error_feedback.h"
#include "common/tensor/parallel.h"

namespace gradwire {
namespace {

// Parameters that were tied through their data would lose their change if one were rewound.
bool AreDisjoint(std::span<const Slot> model) {
  std::vector<std::pair<uintptr_t, size_t>> extents;
  for (const Slot& slot : model) {
    const std::string_view bytes = TensorView(slot.values).bytes();
    if (!bytes.empty()) extents.emplace_back(std::bit_cast<uintptr_t>(bytes.data()), bytes.size());
  }
  std::ranges::sort(extents);
  const auto meet = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  return std::ranges::adjacent_find(extents, meet) == extents.end();
}

// With an `anchor`, that is the update's base.
void AccumulateFloats(std::span<float> sum, float decay, const Update& update, const Anchor* anchor,
                      int threads) {
  ForEachPart(sum.size(), PartsFor(sum.size(), threads), [&](size_t, size_t begin, size_t end) {
    Anchor::Block base;
    std::array<float, kBlockSize> scratch;
    for (; begin < end; begin += kBlockSize) {
      const size_t count = std::min(kBlockSize, end - begin);
      Update block = update.Slice(begin, count);
      if (anchor != nullptr) block.base = anchor->Read(begin, count, base);
      const float* const addend = block.Read(0, {scratch.data(), count}).data();
      float* const entries = &sum[begin];
      if (decay == 1) {
        for (size_t i = 0; i < count; ++i) entries[i] += addend[i];
      } else {
        for (size_t i = 0; i < count; ++i) entries[i] = Decayed(entries[i], decay) + addend[i];
      }
      update.Rewind(begin, count);
    }
  });
}

}  // namespace

absl::Status HostVectors::CheckFits(std::span<const Slot> model) const {
  if (model.size() != layout_.size())
    return Invalid("there are ", model.size(), " tensors, expected ", layout_.size());
  for (size_t i = 0; i < model.size(); ++i) {
    ABSL_RETURN_IF_ERROR(gradwire::CheckFits(layout_[i], model[i].values));
    if (const std::optional<TensorView>& gradient = model[i].gradient)
      ABSL_RETURN_IF_ERROR(gradwire::CheckFits(layout_[i], *gradient));
  }
  return absl::OkStatus();
}

absl::Status HostVectors::Bind(std::span<const Slot> model) {
  ABSL_RETURN_IF_ERROR(CheckFits(model));
  model_ = model;
  disjoint_.reset();
  std::ranges::fill(behind_, std::nullopt);
  return absl::OkStatus();
}

bool HostVectors::CanFuse(std::span<const Slot> model, uint64_t turn) const {
  if (!weights_ || !CheckFits(model).ok() || !AreDisjoint(model)) return false;
  for (size_t i = 0; i < model.size(); ++i) {
    if (model[i].gradient && !weights_->Resembles(i, model[i].values, turn)) return false;
  }
  return true;
}

TensorView HostVectors::Find(size_t tensor, Vector vector) const {
  if (vector == Vector::kModel) return model_[tensor].values;
  if (vector == Vector::kPublished) return weights_.value().tensor(tensor);
  const auto parts = stored_.find(vector.name);
  return parts != stored_.end() ? parts->second[tensor].view() : TensorView();
}

MutableTensorView HostVectors::Writable(size_t tensor, Vector vector) {
  Tensor& part = stored_.try_emplace(vector.name, layout_.size()).first->second[tensor];
  if (part.size() == 0)
    part = {layout_[tensor].size(), vector.held ? HeldAs(layout_[tensor].dtype) : DType::kFloat32};
  return part.mutable_view();
}

std::span<const float> HostVectors::Floats(size_t tensor, Vector vector) const {
  const TensorView part = Find(tensor, vector);
  return {static_cast<const float*>(part.data), part.size};
}

std::span<float> HostVectors::WritableFloats(size_t tensor, Vector vector) {
  const MutableTensorView part = Writable(tensor, vector);
  return {static_cast<float*>(part.data), part.size};
}

Anchor HostVectors::AnchorOf(size_t tensor) const {
  Anchor anchor = {.published = weights_.value().tensor(tensor), .push_share = anchor_.push_share};
  for (const auto& [vector, factor] : anchor_.terms) {
    if (Has(tensor, vector))
      anchor.shares.push_back({Floats(tensor, vector), static_cast<float>(factor)});
  }
  if (!anchor_.push.empty() && !anchor_.push[tensor].absent()) anchor.push = &anchor_.push[tensor];
  return anchor;
}

Update HostVectors::DepartureOf(size_t tensor) const {
  const Slot& slot = model_[tensor];
  if (slot.gradient) return {*slot.gradient, {}, -slot.rate};
  return weights_ ? weights_->ChangeOf(tensor, slot.values) : Update{slot.values};
}

Update HostVectors::Consume(size_t tensor, Term term) {
  const bool of_change = term.vector == Vector::kChange;
  if (!of_change && layout_[tensor].size() > 0 && !Has(tensor, term.vector))
    Writable(tensor, term.vector);
  Update update = of_change ? DepartureOf(tensor) : Update{Find(tensor, term.vector)};
  update.scale *= term.factor;
  if (!of_change || !rewinds_ || !weights_) return update;
  if (!disjoint_) disjoint_ = AreDisjoint(model_);
  if (*disjoint_) {
    update.writable = model_[tensor].values;
    behind_[tensor].emplace();
  }
  return update;
}

void HostVectors::Create(Places places, Vector vector) {
  for (const size_t i : places) Writable(i, vector);
}

void HostVectors::Clear(Places places, Vector vector) {
  const auto parts = stored_.find(vector.name);
  if (parts == stored_.end()) return;
  for (const size_t i : places) parts->second[i] = {};
}

void HostVectors::Add(Vector to, std::span<const CompressedTensor> tensors, double factor) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].absent()) AddTo(tensors[i], factor, Writable(i, to));
  }
}

void HostVectors::Accumulate(Places places, Vector to, float decay, Term addend) {
  for (const size_t i : places) {
    const Update update = Consume(i, addend);
    if (Writable(i, to).dtype == DType::kFloat64) {
      CHECK(decay == 1 && !update.base);
      AddTo({update.size(), DenseForm{update.values, nullptr}}, update.scale, Writable(i, to));
      continue;
    }
    const std::optional<Anchor> anchor = update.base ? std::optional(AnchorOf(i)) : std::nullopt;
    AccumulateFloats(WritableFloats(i, to), decay, update, anchor ? &*anchor : nullptr, threads_);
  }
}

std::vector<CompressedTensor> HostVectors::Select(
    Places places, std::optional<Term> addend, const Compressor& compressor,
    absl::FunctionRef<RoundSettings(size_t tensor)> settings) {
  // The pass that selects can add a change only from the published weights.
  if (addend && !(anchor_.terms.empty() && anchor_.push.empty()))
    Accumulate(places, Vector::kResidual, 1, std::exchange(addend, std::nullopt).value());
  std::vector<CompressedTensor> sent = Absent(layout_);
  for (const size_t i : places) {
    const Update update = addend ? Consume(i, *addend) : Update();
    const Signal signal = {sent[i].size, addend ? &update : nullptr,
                           WritableFloats(i, Vector::kResidual), threads_};
    sent[i] = MethodOf(compressor).compress(signal, compressor, settings(i));
  }
  return sent;
}

void HostVectors::Put(Vector to, std::span<const CompressedTensor> tensors) {
  if (to == Vector::kPublished) {
    weights_ = Weights::FromRecords(layout_, tensors);
    std::ranges::fill(behind_, std::nullopt);
    return;
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const auto* sparse = std::get_if<SparseForm>(&tensors[i].form)) {
      const std::span entries = WritableFloats(i, to);
      for (size_t n = 0; n < sparse->indices.size(); ++n)
        entries[sparse->indices[n]] = sparse->values[n];
    } else if (!tensors[i].absent()) {
      Expand(tensors[i], Writable(i, to));
    }
  }
}

void HostVectors::WritePublished(size_t tensor) {
  const TensorView from = weights_.value().tensor(tensor);
  const MutableTensorView to = model_[tensor].values;
  const auto behind = std::exchange(behind_[tensor], std::vector<uint32_t>());
  if (behind && to.dtype == DType::kFloat32) {
    for (const uint32_t i : *behind)
      static_cast<float*>(to.data)[i] = static_cast<const float*>(from.data)[i];
  } else if (behind && behind->size() <= to.size / 32) {
    for (const uint32_t i : *behind) Convert(from.Slice(i, 1), to.Slice(i, 1));
  } else {
    Convert(from, to);
  }
}

void HostVectors::Copy(Places places, Vector to, Vector from) {
  for (const size_t i : places) {
    const bool of_anchor = from == Vector::kAnchor;
    if (to == Vector::kModel &&
        (from == Vector::kPublished || (of_anchor && AnchorOf(i).is_published()))) {
      WritePublished(i);
      continue;
    }
    if (to == Vector::kModel) behind_[i].reset();
    const auto target = [&] { return to == Vector::kModel ? model_[i].values : Writable(i, to); };
    if (of_anchor) {
      AnchorOf(i).CopyTo(target(), threads_);
    } else if (from == Vector::kChange) {
      Read({&i, 1}, from, [&](size_t, const Update& change) { change.CopyTo(target()); });
    } else if (Has(i, from)) {
      Convert(Find(i, from), target());
    } else {
      Clear({&i, 1}, to);
    }
  }
}

absl::Status HostVectors::Publish() {
  std::vector<MutableTensorView> views;
  views.reserve(model_.size());
  for (const Slot& slot : model_) views.push_back(slot.values);
  ABSL_ASSIGN_OR_RETURN(weights_, Weights::FromModel(layout_, views));
  std::ranges::fill(behind_, std::nullopt);
  return absl::OkStatus();
}

void HostVectors::Apply(std::span<const CompressedTensor> result) {
  weights_.value().Apply(result);
  for (size_t i = 0; i < result.size(); ++i) {
    std::optional<std::vector<uint32_t>>& behind = behind_[i];
    if (!behind || result[i].absent()) continue;
    const auto* sparse = std::get_if<SparseForm>(&result[i].form);
    if (sparse != nullptr && behind->size() < result[i].size) {
      behind->insert(behind->end(), sparse->indices.begin(), sparse->indices.end());
    } else {
      behind.reset();
    }
  }
}

absl::Status HostVectors::Check(Places places, double limit) {
  for (const size_t i : places) {
    const TensorView values = model_[i].values;
    if (!IsFloat(values.dtype)) continue;
    ABSL_RETURN_IF_ERROR(InTensor(layout_[i], layout_[i].role == Role::kBuffer
                                                  ? CheckPeak(Peak(values), DBL_MAX)
                                                  : DepartureOf(i).Check(limit, threads_)));
  }
  return absl::OkStatus();
}

std::vector<size_t> HostVectors::Edited(Places places) {
  std::vector<size_t> edited;
  for (const size_t i : places) {
    if (!weights_ || !AnchorOf(i).Matches(model_[i].values)) {
      edited.push_back(i);
    } else if (AnchorOf(i).is_published()) {
      behind_[i].emplace();
    }
  }
  return edited;
}

std::vector<double> HostVectors::SquaredNorms(Places places, Vector vector) {
  std::vector<double> norms;
  Read(places, vector, [&](size_t, const Update& part) { norms.push_back(part.SquaredNorm()); });
  return norms;
}

void HostVectors::Read(Places places, Vector vector,
                       absl::FunctionRef<void(size_t tensor, const Update&)> visit) {
  for (const size_t i : places) {
    Update update = vector == Vector::kChange ? DepartureOf(i) : Consume(i, {vector});
    Tensor anchor;
    if (update.base && !AnchorOf(i).is_published()) {
      anchor = {update.size(), update.base->dtype};
      AnchorOf(i).CopyTo(anchor.mutable_view(), threads_);
      update = {update.values, anchor.view()};
    }
    visit(i, update);
  }
}

}  // namespace gradwire
