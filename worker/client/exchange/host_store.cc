#include "worker/client/exchange/host_store.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/tensor/kernels.h"

namespace gradwire::client {

absl::Status HostStore::MoveTo(ModelStore& other) {
  other.Load(std::exchange(mirror_.weights(), std::nullopt),
             std::exchange(encoder_.state(), encoder_.EmptyState()));
  ABSL_RETURN_IF_ERROR(other.MoveAnchor(push_, shares()));
  return MoveAnchor(nullptr, {});
}

absl::Status HostStore::Publish(Model model) {
  ABSL_ASSIGN_OR_RETURN(mirror_.weights(), Weights::FromModel(layout_, ViewsOf(model)));
  return absl::OkStatus();
}

std::vector<size_t> HostStore::Edited(Model model, std::span<const size_t> tensors) {
  std::vector<size_t> edited;
  for (const size_t i : tensors) {
    if (!anchor_.Matches(i, model[i].values)) edited.push_back(i);
  }
  return edited;
}

bool HostStore::EditedThroughout(Model model, size_t tensor, size_t parts) {
  for (size_t part = 0; part < parts; ++part) {
    if (anchor_.Matches(tensor, model[tensor].values, parts, part)) return false;
  }
  return true;
}

absl::StatusOr<SharedBytes> HostStore::Compress(Model model, uint64_t round,
                                                const StepOptions& options, ModelState& state) {
  const bool rewinds = encoder_.sparse() && mirror_.CanRewind(model);
  ABSL_ASSIGN_OR_RETURN(SharedBytes payload,
                        encoder_.Encode(mirror_.UpdatesOf(model, rewinds), round, options));
  for (size_t i = 0; rewinds && i < model.size(); ++i) {
    if (!model[i].present && !leaves_alone(i)) Convert(weights().tensor(i), model[i].values);
  }
  state = rewinds ? ModelState::kPublished : ModelState::kUnknown;
  return payload;
}

double HostStore::SquaredWeights(std::span<const size_t> tensors) {
  double sum = 0;
  for (const size_t i : tensors) sum += Update{weights().tensor(i)}.SquaredNorm();
  return sum;
}

double HostStore::SquaredResidual() {
  double sum = 0;
  for (const ErrorFeedback& feedback : encoder_.state().feedback)
    sum += kernels::SumOfSquares(feedback.residual());
  return sum;
}

void HostStore::ClearWhereChanged() {
  const Weights before = std::exchange(marked_, std::nullopt).value();
  for (size_t i = 0; i < layout_.size(); ++i)
    encoder_.state().ClearWhereChanged(i, before.tensor(i), weights().tensor(i));
}

void HostStore::WriteUntrained(Model model) {
  for (size_t i = 0; i < model.size(); ++i) {
    if (!trains(i) && !leaves_alone(i) && layout_[i].role == Role::kParameter)
      Convert(weights().tensor(i), model[i].values);
  }
}

void HostStore::Load(std::optional<Weights> weights, CompressorState unsent) {
  encoder_.SetState(std::move(unsent));
  mirror_.weights() = std::move(weights);
}

}  // namespace gradwire::client
