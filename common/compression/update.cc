#include "common/compression/update.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>

#include "common/base/errors.h"
#include "common/tensor/kernels.h"
#include "common/tensor/parallel.h"

namespace gradwire {
namespace {

// The view as a plain array, or null.
const float* AsFloats(TensorView view) {
  const bool aligned = std::bit_cast<uintptr_t>(view.data) % alignof(float) == 0;
  return view.dtype == DType::kFloat32 && aligned ? static_cast<const float*>(view.data) : nullptr;
}

bool IsFloat32(const Update& update) {
  return AsFloats(update.values) != nullptr && (!update.base || AsFloats(*update.base) != nullptr);
}

// The general case, for any types.
void ReadDoubles(const Update& update, size_t begin, std::span<double> out) {
  Convert(update.values.Slice(begin, out.size()), MutableView(out));
  if (update.base) {
    std::array<double, kBlockSize> storage;
    std::array<double, kBlockSize> base;
    const MutableTensorView rounded = {storage.data(), out.size(), update.values.dtype};
    Convert(update.base->Slice(begin, out.size()), rounded);
    Convert(rounded, MutableView(std::span(base.data(), out.size())));
    for (size_t i = 0; i < out.size(); ++i) out[i] -= base[i];
  }
  for (double& x : out) x *= update.scale;
}

// Calls `visit` with each block of entries, in the type that the update is held in.
template <typename Visit>
void ForEachBlock(const Update& update, DType dtype, Visit visit) {
  std::array<float, kBlockSize> floats;
  std::array<double, kBlockSize> doubles;
  for (size_t begin = 0; begin < update.size(); begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, update.size() - begin);
    if (dtype == DType::kFloat32) {
      visit(begin, update.Read(begin, {floats.data(), count}));
    } else {
      ReadDoubles(update, begin, {doubles.data(), count});
      visit(begin, std::span<const double>(doubles.data(), count));
    }
  }
}

// The largest magnitude of an entry, or infinity if one is not finite.
double PeakOf(const Update& update, int threads) {
  std::vector<double> peaks(PartsFor(update.size(), threads));
  ForEachPart(update.size(), peaks.size(), [&](size_t part, size_t begin, size_t end) {
    double peak = 0;
    const auto include = [&](size_t /*begin*/, auto entries) {
      const double own = Peak(View(entries));
      peak = std::isnan(own) ? INFINITY : std::max(peak, own);
    };
    const Update slice = update.Slice(begin, end - begin);
    if (slice.Plain().empty()) {
      ForEachBlock(slice, HeldAs(update.values.dtype), include);
    } else {
      include(0, slice.Plain());
    }
    peaks[part] = peak;
  });
  return std::ranges::max(peaks);
}

}  // namespace

std::span<const float> Update::Plain() const {
  if (base || scale != 1 || AsFloats(values) == nullptr) return {};
  return {AsFloats(values), size()};
}

void Update::Rewind(size_t begin, size_t count) const {
  if (writable && base) Convert(base->Slice(begin, count), writable->Slice(begin, count));
}

std::span<const float> Update::Read(size_t begin, std::span<float> scratch) const {
  if (!IsFloat32(*this)) {
    std::array<double, kBlockSize> wide;
    ReadDoubles(*this, begin, {wide.data(), scratch.size()});
    Convert(View(std::span(wide.data(), scratch.size())), MutableView(scratch));
    return scratch;
  }
  std::span<const float> entries(AsFloats(values) + begin, scratch.size());
  if (base) {
    kernels::Subtract(entries.data(), AsFloats(*base) + begin, scratch);
    entries = scratch;
  }
  if (scale == 1) return entries;
  const auto factor = static_cast<float>(scale);
  for (size_t i = 0; i < scratch.size(); ++i) scratch[i] = factor * entries[i];
  return scratch;
}

size_t Update::AddAndCollect(size_t begin, std::span<float> sum, uint32_t threshold,
                             uint32_t* indices) const {
  if (!IsFloat32(*this)) {
    std::array<float, kBlockSize> scratch;
    const std::span entries = Read(begin, {scratch.data(), sum.size()});
    Rewind(begin, sum.size());
    return kernels::AddAndCollect(sum, {entries.data()}, threshold, indices);
  }
  const kernels::Addend addend = {
      AsFloats(values) + begin, base ? AsFloats(*base) + begin : nullptr, static_cast<float>(scale),
      writable ? static_cast<float*>(writable->data) + begin : nullptr};
  return kernels::AddAndCollect(sum, addend, threshold, indices);
}

void Update::CopyTo(MutableTensorView out) const {
  ForEachBlock(*this, out.dtype, [&](size_t begin, auto block) {
    Convert(View(block), out.Slice(begin, block.size()));
  });
}

void Update::Gather(std::span<const uint32_t> indices, std::span<float> sums) const {
  if (!IsFloat32(*this)) {
    std::array<float, 1> entry;
    for (size_t i = 0; i < indices.size(); ++i) sums[i] += Read(indices[i], entry)[0];
    return;
  }
  const float* x = AsFloats(values);
  const float* from = base ? AsFloats(*base) : nullptr;
  const auto factor = static_cast<float>(scale);
  for (size_t i = 0; i < indices.size(); ++i) {
    sums[i] += factor * (from != nullptr ? x[indices[i]] - from[indices[i]] : x[indices[i]]);
  }
}

double Update::SquaredNorm() const {
  // Separate sums let the processor overlap the additions, in an order that is still fixed.
  std::array<double, 8> sums = {};
  ForEachBlock(*this, DType::kFloat32, [&](size_t /*begin*/, auto block) {
    for (size_t i = 0; i < block.size(); ++i) {
      sums[i % sums.size()] += static_cast<double>(block[i]) * block[i];
    }
  });
  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}

absl::Status Update::Check(double limit, int threads) const {
  // The values alone usually show that all is well. A quarter leaves room for every rounding.
  const double room = std::min(limit, double{FLT_MAX}) / 4 / std::max(1.0, std::fabs(scale));
  const bool bounded = !base || base_bound <= std::min<double>(room, LargestFinite(values.dtype));
  if (bounded && std::fabs(scale) <= FLT_MAX && PeakOf({values}, threads) <= room) {
    return absl::OkStatus();
  }
  return CheckPeak(PeakOf(*this, threads), limit);
}

absl::Status CheckPeak(double peak, double limit) {
  if (!std::isfinite(peak)) return Invalid("a value is not finite");
  if (peak > limit) return Invalid("a value of magnitude ", peak, " is over the limit of ", limit);
  return absl::OkStatus();
}

}  // namespace gradwire
