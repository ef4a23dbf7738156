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
          push_.empty() ? nullptr : &push_[tensor], shares_};
}

absl::Status ModelAnchor::TakeSteps(std::span<const Slot> model, float residual_decay,
                                    int threads) {
  for (size_t i = 0; i < model.size(); ++i) {
    if (!trains(i) && layout_[i].role == Role::kParameter) continue;
    const absl::Status status =
        weights().ChangeOf(i, model[i].values).Check(kMaxUpdateMagnitude, threads);
    if (!status.ok()) return AsBadUpdate(InTensor(layout_[i], status));
  }
  for (size_t i = 0; i < model.size(); ++i) {
    if (trains(i)) AnchorOf(i).TakeSteps(model[i].values, residual_decay, threads);
  }
  return absl::OkStatus();
}

uint64_t ModelAnchor::BufferBytes(std::span<const Slot> model) const {
  uint64_t bytes = 0;
  for (size_t i = 0; i < model.size(); ++i) {
    if (layout_[i].role == Role::kBuffer &&
        weights().ChangeOf(i, model[i].values).SquaredNorm() != 0)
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
    } else if (with_buffers && layout_[i].role == Role::kBuffer) {
      sent = CompressBuffer(weights().ChangeOf(i, model[i].values));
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
    if (trains(i)) AnchorOf(i).CopyTo(model[i].values, threads);
  }
}

bool ModelAnchor::Matches(size_t tensor, TensorView values, size_t parts, uint64_t part) {
  const DefaultFloatMode float_mode;
  return AnchorOf(tensor).Matches(values, parts, part);
}

void ModelAnchor::CopyTensor(size_t tensor, MutableTensorView out) {
  const DefaultFloatMode float_mode;
  AnchorOf(tensor).CopyTo(out, 1);
}

void ModelAnchor::AddToResidual(size_t tensor, TensorView change) {
  encoder_.state().feedback[tensor].Add({change.size, DenseForm{change, nullptr}}, 1);
}

}  // namespace gradwire::client
