#include "worker/client/exchange/model_anchor.h"

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/float_mode.h"

namespace gradwire::client {

void ModelAnchor::NoteTrained(size_t tensor) {
  if (layout_[tensor].role == Role::kParameter)
    encoder_.state().feedback[tensor].mutable_residual();
}

Anchor ModelAnchor::AnchorOf(size_t tensor) {
  if (!trains(tensor)) return {weights().tensor(tensor), {}};
  return {weights().tensor(tensor), encoder_.state().feedback[tensor].mutable_residual(),
          push_.empty() || push_[tensor].replaces ? nullptr : &push_[tensor], shares_};
}

absl::Status ModelAnchor::TakeSteps(std::span<const Slot> model, float residual_decay,
                                    int threads) {
  for (size_t i = 0; i < model.size(); ++i) {
    if (!trains(i) && layout_[i].role == Role::kParameter) continue;
    const absl::Status status =
        layout_[i].role == Role::kBuffer
            ? CheckBuffer(model[i].values)
            : weights().ChangeOf(i, model[i].values).Check(kMaxUpdateMagnitude, threads);
    if (!status.ok()) return AsBadUpdate(InTensor(layout_[i], status));
  }
  for (size_t i = 0; i < model.size(); ++i) {
    if (trains(i) && !store_.leaves_alone(i))
      AnchorOf(i).TakeSteps(model[i].values, residual_decay, threads);
  }
  return absl::OkStatus();
}

uint64_t ModelAnchor::BufferBytes(std::span<const Slot> model) const {
  uint64_t bytes = 0;
  for (size_t i = 0; i < model.size(); ++i) {
    if (layout_[i].role == Role::kBuffer && !store_.leaves_alone(i) &&
        !EqualsRounded(weights().tensor(i), model[i].values))
      bytes += weights().tensor(i).bytes().size();
  }
  return bytes;
}

SharedBytes ModelAnchor::Encode(std::span<const Slot> model, Sparsity sparsity, bool with_buffers,
                                int threads) {
  std::string payload = StartPayload();
  for (size_t i = 0; i < model.size(); ++i) {
    CompressedTensor sent = {model[i].values.size};
    if (trains(i)) {
      sent = encoder_.state().feedback[i].CompressResidual(
          {.density = sparsity.density,
           .max_magnitude = LargestFinite(layout_[i].dtype),
           .threads = threads,
           .coding = sparsity.coding});
    } else if (with_buffers && layout_[i].role == Role::kBuffer && !store_.leaves_alone(i)) {
      sent = CompressBuffer(model[i].values, weights().tensor(i));
    }
    AppendRecord(sent, payload);
  }
  return Share(std::move(payload));
}

absl::Status ModelAnchor::Move(const SharedBytes& push, AnchorShares shares) {
  shares_ = shares;
  push_.clear();
  if (push) {
    ABSL_ASSIGN_OR_RETURN(push_, DecodePayload(push, layout_));
  }
  return absl::OkStatus();
}

void ModelAnchor::CopyTo(std::span<const Slot> model, int threads) {
  for (size_t i = 0; i < model.size(); ++i) {
    if (trains(i) && !store_.leaves_alone(i)) AnchorOf(i).CopyTo(model[i].values, threads);
  }
}

bool ModelAnchor::Matches(size_t tensor, TensorView values, size_t parts, uint64_t part) {
  const DefaultFloatMode float_mode;
  if (layout_[tensor].role == Role::kBuffer) return EqualsRounded(weights().tensor(tensor), values);
  return AnchorOf(tensor).Matches(values, parts, part);
}

void ModelAnchor::CopyTensor(size_t tensor, MutableTensorView out) {
  const DefaultFloatMode float_mode;
  if (layout_[tensor].role == Role::kBuffer) return Convert(weights().tensor(tensor), out);
  AnchorOf(tensor).CopyTo(out, 1);
}

void ModelAnchor::AddToResidual(size_t tensor, TensorView change) {
  encoder_.state().feedback[tensor].Add({change.size, DenseForm{change, nullptr}}, 1);
}

}  // namespace gradwire::client
