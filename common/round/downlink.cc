#include "common/round/downlink.h"

#include <algorithm>
#include <array>

#include "common/base/random.h"
#include "common/codec/payload.h"
#include "common/round/aggregation.h"
#include "common/round/sparsity.h"
#include "common/tensor/kernels.h"

namespace gradwire {

std::vector<CompressedTensor> Aggregate(std::span<const PushedTensors> pushes, const Layout& layout,
                                        Aggregation aggregation) {
  const bool weighted =
      aggregation == Aggregation::kWeightedMean &&
      std::ranges::any_of(pushes, [](const PushedTensors& push) { return push.examples > 0; });
  std::vector<CompressedTensor> aggregate;
  std::vector<Contribution> parts(pushes.size());
  for (size_t i = 0; i < layout.size(); ++i) {
    for (size_t p = 0; p < pushes.size(); ++p) {
      const PushedTensors& push = pushes[p];
      parts[p] = {&push.tensors[i], weighted ? static_cast<double>(push.examples) : 1,
                  layout[i].role == Role::kParameter ? push.parameter_scale
                  : layout[i].dtype == DType::kInt64 ? 1
                                                     : push.buffer_scale};
    }
    if (pushes.empty()) {
      aggregate.push_back({layout[i].size(), AbsentForm{}});
      continue;
    }
    const bool votes = aggregation == Aggregation::kVote && layout[i].role == Role::kParameter;
    aggregate.push_back(votes ? MajorityVote(parts) : WeightedMean(parts, HeldAs(layout[i].dtype)));
  }
  return aggregate;
}

Downlink::Downlink(Layout layout, const Recipe& recipe)
    : layout_(std::move(layout)),
      recipe_(recipe),
      sparse_(MethodOf(recipe.downlink).sparse()),
      state_(layout_, recipe.downlink) {}

bool Downlink::PassesThrough(size_t tensor, const CompressedTensor& aggregate) const {
  return aggregate.absent() || layout_[tensor].role == Role::kBuffer ||
         (!sparse_ && !recipe_.has_outer_step());
}

CompressedTensor Downlink::OuterStep(size_t tensor, const CompressedTensor& aggregate) {
  Tensor step(aggregate.size, DType::kFloat32);
  Expand(aggregate, step.mutable_view());
  const std::span values(static_cast<float*>(step.mutable_view().data), step.size());
  const auto decay = static_cast<float>(recipe_.outer_momentum);
  if (recipe_.outer_momentum != 0) {
    std::vector<float>& momentum = state_.momentum[tensor];
    momentum.resize(values.size());
    kernels::DecayAndAdd(momentum, decay, values.data());
    for (size_t i = 0; i < values.size(); ++i) values[i] += decay * momentum[i];
  }
  for (float& value : values) value *= static_cast<float>(recipe_.outer_rate);
  return OwningDense(std::move(step));
}

std::string Downlink::Encode(std::span<const CompressedTensor> aggregate, uint64_t round,
                             int threads) {
  std::vector<CompressedTensor> published;
  SeededRandom seeds(round);
  for (size_t i = 0; i < aggregate.size(); ++i) {
    const RoundSettings settings = {.density = DensityInRound(recipe_.downlink, round),
                                    .seed = seeds.Next(),
                                    .max_magnitude = LargestFinite(layout_[i].dtype),
                                    .threads = threads};
    if (PassesThrough(i, aggregate[i])) {
      published.push_back(aggregate[i]);
    } else if (!sparse_) {
      published.push_back(OuterStep(i, aggregate[i]));
    } else if (recipe_.has_outer_step()) {
      published.push_back(state_.feedback[i].CompressChecked(OuterStep(i, aggregate[i]), settings));
    } else {
      published.push_back(state_.feedback[i].CompressChecked(aggregate[i], settings));
    }
  }
  return EncodePayload(published);
}

void Downlink::Replay(std::span<const CompressedTensor> aggregate,
                      std::span<const CompressedTensor> published) {
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (PassesThrough(i, aggregate[i])) continue;
    const CompressedTensor step =
        recipe_.has_outer_step() ? OuterStep(i, aggregate[i]) : aggregate[i];
    if (sparse_) {
      state_.feedback[i].Add(step, 1);
      state_.feedback[i].Add(published[i], -1);
    }
  }
}

void Downlink::Accumulate(size_t tensor, const CompressedTensor& aggregate, OuterFactors factors) {
  ErrorFeedback& feedback = state_.feedback[tensor];
  const std::span<float> residual = feedback.mutable_residual();
  if (factors.residual_decay != 1) {
    for (float& entry : residual) entry = Decayed(entry, factors.residual_decay);
  }
  feedback.Add(aggregate, factors.rate);
}

std::string Downlink::Encode(std::span<const CompressedTensor> aggregate, const AutoRound& round,
                             int threads) {
  std::vector<size_t> sizes;
  uint64_t elements = 0;
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (!PassesThrough(i, aggregate[i])) elements += sizes.emplace_back(aggregate[i].size);
  }
  const Sparsity sparsity = SparsityWithin(
      sizes, round.result_bytes, MostDensity(recipe_.rule, elements, round.steps, round.last));
  std::string payload = StartPayload();
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (PassesThrough(i, aggregate[i])) {
      AppendRecord(aggregate[i], payload);
      continue;
    }
    Accumulate(i, aggregate[i], round.factors);
    const RoundSettings settings = {.density = sparsity.density,
                                    .max_magnitude = LargestFinite(layout_[i].dtype),
                                    .threads = threads,
                                    .coding = sparsity.coding};
    AppendRecord(state_.feedback[i].CompressResidual(settings), payload);
  }
  return payload;
}

void Downlink::Replay(std::span<const CompressedTensor> aggregate,
                      std::span<const CompressedTensor> published, OuterFactors factors) {
  for (size_t i = 0; i < aggregate.size(); ++i) {
    if (PassesThrough(i, aggregate[i])) continue;
    Accumulate(i, aggregate[i], factors);
    state_.feedback[i].Add(published[i], -1);
  }
}

}  // namespace gradwire
