#include "common/round/anchor.h"

#include <algorithm>

#include "common/base/float_mode.h"
#include "common/tensor/parallel.h"

namespace gradwire {
namespace {

template <typename T>
void AddShares(const Anchor& anchor, size_t begin, MutableTensorView out) {
  const T* sum = static_cast<const T*>(anchor.published.data) + begin;
  T* const entries = static_cast<T*>(out.data);
  if (anchor.shares.empty()) std::copy_n(sum, out.size, entries);
  for (const auto [values, factor] : anchor.shares) {
    for (size_t i = 0; i < out.size; ++i) entries[i] = sum[i] + factor * values[begin + i];
    sum = entries;
  }
}

}  // namespace

TensorView Anchor::Read(size_t begin, size_t count, Block& scratch) const {
  if (is_published()) return published.Slice(begin, count);
  const MutableTensorView out = {scratch.bytes.data(), count, published.dtype};
  published.dtype == DType::kFloat64 ? AddShares<double>(*this, begin, out)
                                     : AddShares<float>(*this, begin, out);
  if (push != nullptr) AddTo(*push, push_share, out, begin);
  return out;
}

void Anchor::CopyTo(MutableTensorView model, int threads) const {
  const DefaultFloatMode float_mode;
  ForEachPart(model.size, PartsFor(model.size, threads), [&](size_t, size_t begin, size_t end) {
    Block scratch;
    for (; begin < end; begin += kBlockSize) {
      const size_t count = std::min(kBlockSize, end - begin);
      Convert(Read(begin, count, scratch), model.Slice(begin, count));
    }
  });
}

bool Anchor::Matches(TensorView model, size_t parts, uint64_t part) const {
  const DefaultFloatMode float_mode;
  Block scratch;
  parts = std::clamp<size_t>(model.size / kBlockSize, 1, parts);
  for (size_t begin = part % parts * kBlockSize; begin < model.size; begin += parts * kBlockSize) {
    const size_t count = std::min(kBlockSize, model.size - begin);
    if (!EqualsRounded(Read(begin, count, scratch), model.Slice(begin, count))) return false;
  }
  return true;
}

}  // namespace gradwire
