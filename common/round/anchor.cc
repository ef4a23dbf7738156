#include "common/round/anchor.h"

#include <algorithm>
#include <array>

#include "common/compression/update.h"
#include "common/tensor/parallel.h"

namespace gradwire {
namespace {

template <typename T>
void ComputeAnchor(const Anchor& anchor, size_t begin, std::span<T> out) {
  const T* published = static_cast<const T*>(anchor.published.data) + begin;
  const float share = anchor.shares.residual;
  if (anchor.residual.empty() || share == 0) {
    std::copy_n(published, out.size(), out.begin());
  } else {
    const float* residual = &anchor.residual[begin];
    for (size_t i = 0; i < out.size(); ++i) out[i] = published[i] + share * residual[i];
  }
  if (anchor.push != nullptr) AddTo(*anchor.push, anchor.shares.push, MutableView(out), begin);
}

// Calls `visit(begin, block)` with each block of the anchor, as float or double.
template <typename Visit>
void ForEachAnchorBlock(const Anchor& anchor, int threads, Visit visit) {
  const auto walk = [&](auto storage, size_t begin, size_t end) {
    for (; begin < end; begin += kBlockSize) {
      const std::span block(storage.data(), std::min(kBlockSize, end - begin));
      ComputeAnchor(anchor, begin, block);
      visit(begin, block);
    }
  };
  const size_t size = anchor.published.size;
  ForEachPart(size, PartsFor(size, threads), [&](size_t /*part*/, size_t begin, size_t end) {
    if (anchor.published.dtype == DType::kFloat64) {
      walk(std::array<double, kBlockSize>(), begin, end);
    } else {
      walk(std::array<float, kBlockSize>(), begin, end);
    }
  });
}

}  // namespace

void Anchor::TakeSteps(TensorView model, float decay, int threads) const {
  ForEachAnchorBlock(*this, threads, [&](size_t begin, auto block) {
    std::array<float, kBlockSize> scratch;
    const Update change = {model.Slice(begin, block.size()), View(block)};
    const std::span steps = change.Read(0, {scratch.data(), block.size()});
    float* const sum = &residual[begin];
    for (size_t i = 0; i < steps.size(); ++i) sum[i] = Decayed(sum[i], decay) + steps[i];
  });
}

void Anchor::CopyTo(MutableTensorView model, int threads) const {
  ForEachAnchorBlock(*this, threads, [&](size_t begin, auto block) {
    Convert(View(block), model.Slice(begin, block.size()));
  });
}

bool Anchor::Matches(TensorView model, size_t parts, uint64_t part) const {
  const auto compare = [&](auto storage) {
    std::array<double, kBlockSize> scratch;
    parts = std::clamp<size_t>(model.size / kBlockSize, 1, parts);
    for (size_t begin = part % parts * kBlockSize; begin < model.size;
         begin += parts * kBlockSize) {
      const std::span block(storage.data(), std::min(kBlockSize, model.size - begin));
      ComputeAnchor(*this, begin, block);
      const MutableTensorView rounded = {scratch.data(), block.size(), model.dtype};
      Convert(View(block), rounded);
      if (TensorView(rounded).bytes() != model.Slice(begin, block.size()).bytes()) return false;
    }
    return true;
  };
  return published.dtype == DType::kFloat64 ? compare(std::array<double, kBlockSize>())
                                            : compare(std::array<float, kBlockSize>());
}

}  // namespace gradwire
