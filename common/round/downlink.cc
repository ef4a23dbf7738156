#include "common/round/downlink.h"

#include "absl/status/status_macros.h"
#include "common/base/random.h"
#include "common/round/sparsity.h"
#include "common/round/vectors.h"
#include "common/tensor/kernels.h"

namespace gradwire {

std::vector<std::optional<RoundSettings>> SelectionFor(const Layout& layout, const Recipe& recipe,
                                                       const std::vector<bool>& present,
                                                       uint64_t round,
                                                       const std::optional<AutoRound>& automatic) {
  const auto selects = [&](size_t i) {
    return present[i] && layout[i].role != Role::kBuffer && MethodOf(recipe.downlink).sparse();
  };
  RoundSettings shared = {.density = DensityInRound(recipe.downlink, round)};
  if (automatic) {
    std::vector<size_t> sizes;
    uint64_t elements = 0;
    for (size_t i = 0; i < layout.size(); ++i) {
      if (selects(i)) elements += sizes.emplace_back(layout[i].size());
    }
    const Sparsity sparsity =
        SparsityWithin(sizes, automatic->result_bytes,
                       MostDensity(recipe.rule, elements, automatic->steps, automatic->damping));
    shared = {.density = sparsity.density, .coding = sparsity.coding};
  }
  std::vector<std::optional<RoundSettings>> settings(layout.size());
  SeededRandom seeds(round);
  for (size_t i = 0; i < layout.size(); ++i) {
    shared.seed = automatic ? 0 : seeds.Next();
    shared.max_magnitude = LargestFinite(layout[i].dtype);
    if (selects(i)) settings[i] = shared;
  }
  return settings;
}

Downlink::Downlink(Layout layout, const Recipe& recipe)
    : layout_(std::move(layout)),
      recipe_(recipe),
      sparse_(MethodOf(recipe.downlink).sparse()),
      momentum_(layout_.size()) {
  for (const TensorSpec& spec : layout_) feedback_.emplace_back(recipe.downlink, spec.size());
}

bool Downlink::PassesThrough(size_t tensor, const CompressedTensor& aggregate) const {
  return aggregate.absent() || aggregate.replaces || layout_[tensor].role == Role::kBuffer;
}

CompressedTensor Downlink::OuterStep(const CompressedTensor& aggregate,
                                     std::vector<float>& momentum) const {
  Tensor step(aggregate.size, DType::kFloat32);
  Expand(aggregate, step.mutable_view());
  const std::span values(static_cast<float*>(step.mutable_view().data), step.size());
  const auto decay = static_cast<float>(recipe_.outer_momentum);
  if (recipe_.outer_momentum != 0) {
    momentum.resize(values.size());
    kernels::DecayAndAdd(momentum, decay, values.data());
    for (size_t i = 0; i < values.size(); ++i) values[i] += decay * momentum[i];
  }
  for (float& value : values) value *= static_cast<float>(recipe_.outer_rate);
  return OwningDense(std::move(step));
}

std::vector<CompressedTensor> Downlink::Commit(
    std::span<const CompressedTensor> aggregate, Factors factors,
    absl::FunctionRef<CompressedTensor(size_t tensor)> select) {
  std::vector<CompressedTensor> published;
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (aggregate[i].replaces) {  // What was left of its changes does not apply to the new values.
      feedback_[i].set_residual({});
      momentum_[i].clear();
    }
    const bool changes = !PassesThrough(i, aggregate[i]);
    std::optional<CompressedTensor> outer;
    if (changes && recipe_.has_outer_step()) outer = OuterStep(aggregate[i], momentum_[i]);
    const CompressedTensor& step = outer ? *outer : aggregate[i];
    if (changes && sparse_) {
      feedback_[i].Accumulate(step, factors);
      feedback_[i].Add(published.emplace_back(select(i)), -1);
    } else {
      published.push_back(step);
    }
  }
  return published;
}

std::vector<CompressedTensor> Downlink::Publish(std::span<const CompressedTensor> aggregate,
                                                uint64_t round,
                                                const std::optional<AutoRound>& automatic,
                                                int threads) {
  std::vector<bool> present(aggregate.size());
  for (size_t i = 0; i < aggregate.size(); ++i) present[i] = !PassesThrough(i, aggregate[i]);
  const auto selection = SelectionFor(layout_, recipe_, present, round, automatic);
  return Commit(aggregate, automatic ? automatic->factors : Factors(), [&](size_t i) {
    RoundSettings settings = selection[i].value();
    settings.threads = threads;
    return feedback_[i].Select(settings);
  });
}

void Downlink::Follow(std::span<const CompressedTensor> aggregate, Factors factors,
                      std::span<const CompressedTensor> selected) {
  Commit(aggregate, factors, [&](size_t i) { return selected[i]; });
}

SparseForm Downlink::Candidates(size_t tensor, const CompressedTensor& aggregate, Factors factors,
                                size_t count) {
  return feedback_[tensor].LargestWith(Unselected(tensor, aggregate), factors,
                                       std::min(count, aggregate.size));
}

CompressedTensor Downlink::Unselected(size_t tensor, const CompressedTensor& aggregate) const {
  if (!recipe_.has_outer_step() || PassesThrough(tensor, aggregate)) return aggregate;
  std::vector<float> momentum = momentum_[tensor];
  return OuterStep(aggregate, momentum);
}

std::vector<std::string_view> Downlink::Parts() const {
  std::vector<std::string_view> parts;
  for (size_t i = 0; i < layout_.size(); ++i) {
    parts.push_back(View(feedback_[i].residual()).bytes());
    parts.push_back(View(momentum_[i]).bytes());
  }
  return parts;
}

absl::Status Downlink::Restore(std::span<const std::string_view> parts) {
  ABSL_RETURN_IF_ERROR(CheckStoredVectors(parts, layout_, 2));
  const auto floats = [](std::string_view bytes) {
    std::vector<float> values = ZerosInHugePages<float>(bytes.size() / sizeof(float));
    Convert(View(bytes, DType::kFloat32), MutableView(values));
    return values;
  };
  for (size_t i = 0; i < layout_.size(); ++i) {
    feedback_[i].set_residual(floats(parts[2 * i]));
    momentum_[i] = floats(parts[2 * i + 1]);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
