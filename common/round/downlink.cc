#include "common/round/downlink.h"

#include <algorithm>
#include <array>

#include "common/base/random.h"
#include "common/codec/payload.h"
#include "common/round/aggregation.h"
#include "common/round/sparsity.h"
#include "common/tensor/kernels.h"

namespace gradwire {
namespace {

std::vector<bool> PresenceIn(std::span<const CompressedTensor> tensors) {
  std::vector<bool> present;
  for (const CompressedTensor& tensor : tensors)
    present.push_back(!tensor.absent() && !tensor.replaces);
  return present;
}

void DecayAndAccumulate(const CompressedTensor& aggregate, OuterFactors factors,
                        ErrorFeedback& feedback) {
  const std::span<float> residual = feedback.mutable_residual();
  if (factors.residual_decay != 1) {
    for (float& entry : residual) entry = Decayed(entry, factors.residual_decay);
  }
  feedback.Add(aggregate, factors.rate);
}

void WeighEquallyWithoutExamples(std::span<Contribution> parts) {
  if (std::ranges::any_of(parts, [](const Contribution& part) { return part.weight > 0; })) return;
  for (Contribution& part : parts) part.weight = 1;
}

}  // namespace

std::vector<CompressedTensor> Aggregate(std::span<const PushedTensors> pushes, const Layout& layout,
                                        Aggregation aggregation, std::span<const uint32_t> loaded) {
  std::vector<CompressedTensor> aggregate;
  std::vector<Contribution> parts;
  for (size_t i = 0; i < layout.size(); ++i) {
    const CompressedTensor nothing = {layout[i].size(), AbsentForm{}};
    const bool buffer = layout[i].role == Role::kBuffer;
    const auto replaces = [i](const PushedTensors& push) { return push.tensors[i].replaces; };
    const bool replaced =
        buffer ? std::ranges::any_of(pushes, replaces) : std::ranges::binary_search(loaded, i);
    parts.clear();
    for (const PushedTensors& push : pushes) {
      const auto weight = static_cast<double>(push.examples);
      if (!replaced) {
        parts.push_back({replaces(push) ? &nothing : &push.tensors[i], weight,
                         buffer ? push.buffer_scale : push.parameter_scale});
      } else if (replaces(push) ? push.buffer_scale == 1 : buffer && !push.tensors[i].absent()) {
        parts.push_back({&push.tensors[i], weight});
      }
    }
    WeighEquallyWithoutExamples(parts);
    const bool votes = aggregation == Aggregation::kVote && !buffer;
    aggregate.push_back(parts.empty() ? nothing
                        : replaced    ? MeanReplacement(parts, layout[i])
                        : votes       ? MajorityVote(parts)
                                      : WeightedMean(parts, HeldAs(layout[i].dtype)));
  }
  return aggregate;
}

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
                       MostDensity(recipe.rule, elements, automatic->steps, automatic->last));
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

CompressedTensor SelectAmong(const CompressedTensor& candidates, const Compressor& compressor,
                             RoundSettings settings) {
  SparseForm all = std::get<SparseForm>(candidates.form);
  if (all.values.empty()) return candidates;
  const size_t count =
      std::min(all.values.size(), EntriesToKeep(candidates.size, settings.density));
  settings.density = static_cast<double>(count) / static_cast<double>(all.values.size());
  CompressedTensor sent =
      MethodOf(compressor)
          .compress({.size = all.values.size(), .residual = all.values}, compressor, settings);
  for (uint32_t& index : std::get<SparseForm>(sent.form).indices) index = all.indices[index];
  sent.size = candidates.size;
  return sent;
}

Downlink::Downlink(Layout layout, const Recipe& recipe)
    : layout_(std::move(layout)),
      recipe_(recipe),
      sparse_(MethodOf(recipe.downlink).sparse()),
      state_(layout_, recipe.downlink) {}

bool Downlink::PassesThrough(size_t tensor, const CompressedTensor& aggregate) const {
  return aggregate.absent() || aggregate.replaces || layout_[tensor].role == Role::kBuffer ||
         (!sparse_ && !recipe_.has_outer_step());
}

void Downlink::ForgetReplaced(std::span<const CompressedTensor> aggregate) {
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (aggregate[i].replaces) state_.Clear(i);
  }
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

std::string Downlink::Encode(std::span<const CompressedTensor> aggregate, uint64_t round,
                             int threads) {
  ForgetReplaced(aggregate);
  std::vector<CompressedTensor> published;
  const auto selection = SelectionFor(layout_, recipe_, PresenceIn(aggregate), round, std::nullopt);
  for (size_t i = 0; i < aggregate.size(); ++i) {
    const bool steps = recipe_.has_outer_step() && !PassesThrough(i, aggregate[i]);
    const CompressedTensor stepped =
        steps ? OuterStep(aggregate[i], state_.momentum[i]) : CompressedTensor();
    const CompressedTensor& step = steps ? stepped : aggregate[i];
    std::optional<RoundSettings> settings = selection[i];
    if (settings) settings->threads = threads;
    published.push_back(settings ? state_.feedback[i].CompressChecked(step, *settings) : step);
  }
  return EncodePayload(published);
}

void Downlink::Replay(std::span<const CompressedTensor> aggregate,
                      std::span<const CompressedTensor> published) {
  ForgetReplaced(aggregate);
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (PassesThrough(i, aggregate[i])) continue;
    const CompressedTensor step =
        recipe_.has_outer_step() ? OuterStep(aggregate[i], state_.momentum[i]) : aggregate[i];
    if (sparse_) {
      state_.feedback[i].Add(step, 1);
      state_.feedback[i].Add(published[i], -1);
    }
  }
}

CompressedTensor Downlink::Candidates(size_t tensor, const CompressedTensor& aggregate,
                                      OuterFactors factors, size_t count) {
  if (aggregate.size == 0) return {0, SparseForm{}};
  count = std::min(count, aggregate.size);
  if (!recipe_.automatic())
    return {aggregate.size,
            state_.feedback[tensor].LargestWith(Unselected(tensor, aggregate), count)};
  ErrorFeedback trial = state_.feedback[tensor];
  DecayAndAccumulate(aggregate, factors, trial);
  return {aggregate.size,
          SelectExactly({.size = aggregate.size, .residual = trial.mutable_residual()}, count, 0)};
}

CompressedTensor Downlink::Unselected(size_t tensor, const CompressedTensor& aggregate) const {
  if (!recipe_.has_outer_step() || PassesThrough(tensor, aggregate)) return aggregate;
  std::vector<float> momentum = state_.momentum[tensor];
  return OuterStep(aggregate, momentum);
}

std::string Downlink::Encode(std::span<const CompressedTensor> aggregate, const AutoRound& round,
                             int threads) {
  const auto selection = SelectionFor(layout_, recipe_, PresenceIn(aggregate), 1, round);
  ForgetReplaced(aggregate);
  std::string payload = StartPayload();
  for (size_t i = 0; i < aggregate.size(); ++i) {
    std::optional<RoundSettings> settings = selection[i];
    if (!settings) {
      AppendRecord(aggregate[i], payload);
      continue;
    }
    settings->threads = threads;
    DecayAndAccumulate(aggregate[i], round.factors, state_.feedback[i]);
    AppendRecord(state_.feedback[i].CompressResidual(*settings), payload);
  }
  return payload;
}

void Downlink::Replay(std::span<const CompressedTensor> aggregate,
                      std::span<const CompressedTensor> published, OuterFactors factors) {
  ForgetReplaced(aggregate);
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (PassesThrough(i, aggregate[i])) continue;
    DecayAndAccumulate(aggregate[i], factors, state_.feedback[i]);
    state_.feedback[i].Add(published[i], -1);
  }
}

}  // namespace gradwire
