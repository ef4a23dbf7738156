#include "common/topology/mixing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/codec/payload.h"
#include "common/compression/method.h"
#include "common/formats/archive.h"
#include "common/tensor/kernels.h"

namespace gradwire::topology {
namespace {

// values += rate * (own_weight * own + the sum of weight * (other - own)).
template <typename T>
double MoveAs(const Mixing& mixing, TensorView own, double own_weight,
              std::span<const TensorView> others, double rate, MutableTensorView values) {
  std::array<T, kBlockSize> base;
  std::array<T, kBlockSize> block;
  std::array<T, kBlockSize> move;
  double total = 0;
  for (size_t begin = 0; begin < values.size; begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, values.size - begin);
    const auto read = [&](TensorView from, std::array<T, kBlockSize>& to) {
      Convert(from.Slice(begin, count), MutableView(std::span(to.data(), count)));
    };
    read(own, base);
    for (size_t i = 0; i < count; ++i) move[i] = static_cast<T>(own_weight) * base[i];
    for (size_t source = 0; source < others.size(); ++source) {
      read(others[source], block);
      // Weighing first keeps the difference of two huge values finite.
      const auto weight = static_cast<T>(mixing.sources[source].weight);
      for (size_t i = 0; i < count; ++i) move[i] += weight * block[i] - weight * base[i];
    }
    read(values, block);
    for (size_t i = 0; i < count; ++i) block[i] += static_cast<T>(rate) * move[i];
    Convert(View(std::span(block.data(), count)), values.Slice(begin, count));
    total += kernels::SumOfSquares(std::span<const T>(move.data(), count));
  }
  return std::sqrt(total);
}

double Move(const Mixing& mixing, TensorView own, double own_weight,
            std::span<const TensorView> others, double rate, MutableTensorView values) {
  return HeldAs(values.dtype) == DType::kFloat64
             ? MoveAs<double>(mixing, own, own_weight, others, rate, values)
             : MoveAs<float>(mixing, own, own_weight, others, rate, values);
}

// The scale at which signs are closest to the update.
float MeanMagnitude(const Update& update) {
  std::array<float, kBlockSize> scratch;
  double sum = 0;
  for (size_t begin = 0; begin < update.size(); begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, update.size() - begin);
    for (float entry : update.Read(begin, {scratch.data(), count})) sum += std::fabs(entry);
  }
  return static_cast<float>(sum / static_cast<double>(std::max<size_t>(1, update.size())));
}

// An entry is sent about once in 1 / density steps, and its neighbours pull towards the stale copy
// until then. At a few times this rate they overshoot by more than they had to go.
double StableRate(size_t size, double density) {
  constexpr double kHighest = 0.3;
  if (size == 0) return kHighest;
  return std::min(kHighest,
                  static_cast<double>(EntriesToKeep(size, density)) / static_cast<double>(size));
}

// How many of the `most` largest entries to send, if they are to share one magnitude. k entries
// whose magnitudes add up to s take s^2 / k off the squared difference. So many small ones keep
// the few large ones from ever arriving, and the ranks then drift apart at any rate.
size_t EntriesWorthOneMagnitude(const Update& update, size_t most) {
  struct Bin {
    double sum = 0;
    size_t count = 0;
  };
  constexpr int kUnbinnedBits = 21;  // Four bins for each power of two.
  std::vector<Bin> bins(size_t{1} << (31 - kUnbinnedBits));
  std::array<float, kBlockSize> scratch;
  for (size_t begin = 0; begin < update.size(); begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, update.size() - begin);
    for (float entry : update.Read(begin, {scratch.data(), count})) {
      Bin& bin = bins[std::bit_cast<uint32_t>(std::fabs(entry)) >> kUnbinnedBits];
      bin.sum += std::fabs(entry);
      ++bin.count;
    }
  }
  Bin taken;
  double gain = 0;
  std::pair<double, size_t> best = {0, most};
  for (auto bin = bins.rbegin(); bin != bins.rend() && taken.count < most; ++bin) {
    if (bin->count == 0) continue;
    const size_t count = std::min(bin->count, most - taken.count);
    taken.sum += bin->sum * static_cast<double>(count) / static_cast<double>(bin->count);
    taken.count += count;
    gain = taken.sum * taken.sum / static_cast<double>(taken.count);
    best = std::max(best, {gain, taken.count});
  }
  return gain >= 0.7 * best.first ? most : best.second;
}

}  // namespace

absl::Status CheckMixing(const Mixing& mixing, int rank, int world_size) {
  std::vector<int> sources;
  bool finite = std::isfinite(mixing.self_weight);
  for (const Mixing::Source& source : mixing.sources) {
    sources.push_back(source.rank);
    finite &= std::isfinite(source.weight);
  }
  if (!finite) return Invalid("the weights of an average must be finite");
  for (const std::vector<int>& ranks : {sources, mixing.destinations}) {
    std::set<int> seen = {rank};
    for (int other : ranks) {
      if (other < 0 || other >= world_size || !seen.insert(other).second) {
        return Invalid("rank ", other, " cannot be a neighbour of rank ", rank,
                       ": neighbours are distinct other ranks below ", world_size);
      }
    }
  }
  return absl::OkStatus();
}

double Mix(const Mixing& mixing, std::span<const TensorView> received, MutableTensorView values) {
  double surplus = mixing.self_weight - 1;
  for (const Mixing::Source& source : mixing.sources) surplus += source.weight;
  return Move(mixing, values, std::fabs(surplus) < 1e-12 ? 0 : surplus, received, 1, values);
}

absl::StatusOr<Replicas> Replicas::Create(TensorView start, const Compressor& compressor,
                                          std::optional<double> rate, Mixing mixing) {
  ABSL_RETURN_IF_ERROR(Validate(compressor));
  if (compressor.momentum != 0 || compressor.clip_norm != 0) {
    return Invalid("a compressor for mixing takes neither momentum nor clip_norm");
  }
  if (rate && !(*rate > 0 && *rate <= 1)) return Invalid("the rate must be in (0, 1], not ", *rate);
  if (!IsFloat(start.dtype)) return Invalid("mixing takes floating-point values");
  Replicas replicas;
  replicas.layout_ = {{"values", {static_cast<int64_t>(start.size)}, start.dtype}};
  ABSL_RETURN_IF_ERROR(ValidateLayout(replicas.layout_));
  ABSL_RETURN_IF_ERROR(InContext("start", Update{start}.Check(kMaxUpdateMagnitude)));
  replicas.compressor_ = compressor;
  replicas.rate_ = rate;
  replicas.checksum_ =
      Crc32c(absl::StrCat(Crc32c(start.bytes()), MethodName(compressor.method), compressor.density,
                          " ", rate.value_or(0), " ", compressor.warmup_rounds));
  Tensor first(start.size, HeldAs(start.dtype));
  Convert(start, first.mutable_view());
  replicas.replicas_.assign(mixing.sources.size() + 1, first);
  replicas.mixing_ = std::move(mixing);
  return replicas;
}

absl::StatusOr<std::string> Replicas::Encode(TensorView values) const {
  ABSL_RETURN_IF_ERROR(CheckFits(spec(), values));
  const Update difference = {values, replicas_[0].view()};
  ABSL_RETURN_IF_ERROR(difference.Check(kMaxUpdateMagnitude));
  // All ranks use the same seed, so those that agree send the same.
  RoundSettings round = {DensityInRound(compressor_, steps_ + 1), steps_,
                         LargestFinite(values.dtype)};
  Compressor used = compressor_;
  if (MethodOf(used).sends_signs() || used.method == Method::kStc || used.value_bits == 2) {
    const size_t most = EntriesToKeep(values.size, round.density);
    if (const size_t count = EntriesWorthOneMagnitude(difference, most); count < most) {
      round.density = static_cast<double>(count) / static_cast<double>(values.size);
      if (MethodOf(used).sends_signs()) used = Stc(round.density);
    }
  }
  if (MethodOf(used).sends_signs()) round.rate = MeanMagnitude(difference);
  const CompressedTensor sent = MethodOf(used).compress({values.size, &difference}, used, round);
  return EncodePayload({&sent, 1});
}

absl::StatusOr<double> Replicas::Absorb(std::string_view sent,
                                        std::span<const std::string_view> received,
                                        MutableTensorView values) {
  std::vector<CompressedTensor> differences;
  for (size_t i = 0; i < replicas_.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(auto tensors, DecodePayload(i == 0 ? sent : received[i - 1], layout_));
    differences.push_back(std::move(tensors[0]));
  }
  std::vector<TensorView> views;
  for (size_t i = 0; i < replicas_.size(); ++i) {
    AddTo(differences[i], 1, replicas_[i].mutable_view());
    views.push_back(replicas_[i].view());
  }
  ++steps_;
  const double rate = rate_.value_or(StableRate(values.size, DensityInRound(compressor_, steps_)));
  const auto move = [&](MutableTensorView moved) {
    return Move(mixing_, views[0], 0, std::span(views).subspan(1), rate, moved);
  };
  if (HeldAs(values.dtype) == values.dtype) return move(values);
  unrounded_.resize(values.size);
  std::vector<float> wide(values.size);
  Convert(values, MutableView(wide));
  for (size_t i = 0; i < wide.size(); ++i) unrounded_[i] += wide[i];
  const double length = move(MutableView(unrounded_));
  Convert(View(unrounded_), values);
  Convert(values, MutableView(wide));
  for (size_t i = 0; i < wide.size(); ++i) unrounded_[i] -= wide[i];
  return length;
}

}  // namespace gradwire::topology
