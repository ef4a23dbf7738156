#include "common/compression/update.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "common/io/errors.h"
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

}  // namespace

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
  std::vector<double> peaks(PartsFor(size(), threads));
  ForEachPart(size(), peaks.size(), [&](size_t part, size_t begin, size_t end) {
    double peak = 0;
    ForEachBlock(Slice(begin, end - begin), HeldAs(values.dtype), [&](size_t, auto block) {
      const double block_peak = Peak(View(block));
      peak = std::isnan(block_peak) ? INFINITY : std::max(peak, block_peak);
    });
    peaks[part] = peak;
  });
  const double peak = std::ranges::max(peaks);
  if (!std::isfinite(peak)) return Invalid("a value is not finite");
  if (peak > limit) return Invalid("a value of magnitude ", peak, " is over the limit of ", limit);
  return absl::OkStatus();
}

}  // namespace gradwire
