#include "common/round/uplink.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "common/tensor/kernels.h"

namespace gradwire {

absl::Status CheckRate(double rate) {
  if (rate >= 0 && rate <= kMaxUpdateMagnitude) return absl::OkStatus();
  return Invalid("the rate must be finite and not negative, not ", rate);
}

absl::Status InTensor(const TensorSpec& tensor, const absl::Status& status) {
  return status.ok() ? status : InContext("tensor " + Quote(tensor.name), status);
}

double ClipFactor(const Compressor& compressor, int world_size, double squared_norm) {
  const double limit = compressor.clip_norm / std::sqrt(world_size);
  return squared_norm > limit * limit ? limit / std::sqrt(squared_norm) : 1;
}

absl::Status CheckBuffer(TensorView values) {
  return IsFloat(values.dtype) ? CheckPeak(Peak(values), DBL_MAX) : absl::OkStatus();
}

CompressedTensor CompressBuffer(TensorView values, TensorView published) {
  if (EqualsRounded(published, values)) return {values.size, SparseForm{}};
  return Replacement(values, published.dtype);
}

Uplink::Uplink(Layout layout, const Compressor& compressor, int world_size, double max_magnitude)
    : layout_(std::move(layout)),
      compressor_(compressor),
      world_size_(world_size),
      max_magnitude_(max_magnitude),
      state_(layout_, compressor) {}

bool Uplink::ChecksItself(size_t tensor) const {
  return MethodOf(compressor_).sends_signs() && compressor_.momentum == 0 &&
         max_magnitude_ == kMaxUpdateMagnitude && layout_[tensor].role == Role::kParameter;
}

absl::Status Uplink::Check(std::span<const TensorUpdate> updates, int threads) const {
  if (updates.size() != layout_.size()) {
    return Invalid("there are ", updates.size(), " updates for ", layout_.size(), " tensors");
  }
  for (size_t i = 0; i < updates.size(); ++i) {
    const auto& [update, rate] = updates[i];
    if (!update) continue;
    const TensorSpec& spec = layout_[i];
    ABSL_RETURN_IF_ERROR(CheckFits(spec, update->values));
    ABSL_RETURN_IF_ERROR(InTensor(spec, CheckRate(rate)));
    if (ChecksItself(i)) continue;
    ABSL_RETURN_IF_ERROR(InTensor(spec, spec.role == Role::kBuffer
                                            ? CheckBuffer(update->values)
                                            : update->Check(max_magnitude_, threads)));
  }
  return absl::OkStatus();
}

double Uplink::ClipFactorOf(std::span<const TensorUpdate> updates) const {
  if (compressor_.clip_norm == 0) return 1;
  double squared_norm = 0;
  for (size_t i = 0; i < updates.size(); ++i) {
    const auto& [update, rate] = updates[i];
    if (update && rate > 0 && layout_[i].role == Role::kParameter) {
      squared_norm += update->SquaredNorm() / (rate * rate);
    }
  }
  return ClipFactor(compressor_, world_size_, squared_norm);
}

CompressedTensor Uplink::CompressParameter(size_t tensor, Update update,
                                           const RoundSettings& round) {
  std::vector<float>& momentum = state_.momentum[tensor];
  if (compressor_.momentum == 0) return state_.feedback[tensor].CompressChecked(update, round);

  momentum.resize(update.size());
  std::array<float, kBlockSize> scratch;
  for (size_t begin = 0; begin < momentum.size(); begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, momentum.size() - begin);
    kernels::DecayAndAdd({&momentum[begin], count}, static_cast<float>(compressor_.momentum),
                         update.Read(begin, {scratch.data(), count}).data());
    update.Rewind(begin, count);
  }
  update = {View(momentum)};
  CompressedTensor sent = state_.feedback[tensor].CompressChecked(update, round);
  // Momentum that outlived the entry it was sent with would push in a stale direction.
  if (const auto* sparse = std::get_if<SparseForm>(&sent.form)) {
    for (uint32_t index : sparse->indices) momentum[index] = 0;
  }
  return sent;
}

absl::Status Uplink::Compress(std::span<const TensorUpdate> updates, uint64_t round, uint64_t seed,
                              int threads, absl::FunctionRef<void(const CompressedTensor&)> sink) {
  ABSL_RETURN_IF_ERROR(Check(updates, threads));
  const double clip_factor = ClipFactorOf(updates);
  SeededRandom seeds(seed, round);
  for (size_t i = 0; i < updates.size(); ++i) {
    const RoundSettings settings = {DensityInRound(compressor_, round), seeds.Next(),
                                    LargestFinite(layout_[i].dtype),
                                    static_cast<float>(updates[i].rate), threads};
    std::optional<Update> update = updates[i].update;
    if (!update) {
      sink({layout_[i].size(), AbsentForm{}});
    } else if (layout_[i].role == Role::kBuffer) {
      sink(update->base ? CompressBuffer(update->values, *update->base)
                        : Replacement(update->values, HeldAs(layout_[i].dtype)));
    } else if (ChecksItself(i)) {
      const auto signs = state_.feedback[i].Compress(*update, settings);
      if (!signs.ok()) return InTensor(layout_[i], signs.status());
      sink(*signs);
    } else {
      update->scale *= clip_factor;
      sink(CompressParameter(i, *update, settings));
    }
  }
  return absl::OkStatus();
}

void Uplink::TakeBack(std::span<const CompressedTensor> sent) {
  for (size_t i = 0; i < sent.size(); ++i) {
    if (layout_[i].role == Role::kParameter && !sent[i].replaces)
      state_.feedback[i].Add(sent[i], 1);
  }
}

}  // namespace gradwire
