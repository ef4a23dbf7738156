#include "common/codec/compressed_tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "absl/log/check.h"
#include "common/codec/bit_stream.h"
#include "common/tensor/bit_kernels.h"
#include "common/tensor/kernels.h"

namespace gradwire {
namespace {

bool BitAt(std::span<const uint64_t> bitmap, size_t i) { return (bitmap[i / 64] >> (i % 64)) & 1; }

template <typename T>
void AddForm(const AbsentForm& /*absent*/, T /*factor*/, std::span<T> /*sum*/, size_t /*begin*/) {}

template <typename T>
void AddForm(const DenseForm& dense, T factor, std::span<T> sum, size_t begin) {
  std::array<T, kBlockSize> block;
  for (size_t offset = 0; offset < sum.size(); offset += kBlockSize) {
    const std::span values(block.data(), std::min(kBlockSize, sum.size() - offset));
    Convert(dense.values.Slice(begin + offset, values.size()), MutableView(values));
    for (size_t i = 0; i < values.size(); ++i) sum[offset + i] += factor * values[i];
  }
}

template <typename T>
void AddForm(const SparseForm& sparse, T factor, std::span<T> sum, size_t begin) {
  const auto rank_of = [&](size_t index) {
    return static_cast<size_t>(std::ranges::lower_bound(sparse.indices, index) -
                               sparse.indices.begin());
  };
  // Each entry of a large tensor is a cache miss, so ask for it well before it is needed.
  constexpr size_t kAhead = 32;
  const size_t end = rank_of(begin + sum.size());
  for (size_t i = rank_of(begin); i < end; ++i) {
    if (i + kAhead < end) __builtin_prefetch(&sum[sparse.indices[i + kAhead] - begin], 1);
    sum[sparse.indices[i] - begin] += factor * static_cast<T>(sparse.values[i]);
  }
}

void AddForm(const SignForm& signs, float factor, std::span<float> sum, size_t begin) {
  kernels::AddSigns(sum, factor * signs.scale, signs.nonzero.data() + begin / 64,
                    signs.negative.data() + begin / 64);
}

void AddForm(const SignForm& signs, double factor, std::span<double> sum, size_t begin) {
  const double step = factor * signs.scale;
  for (size_t i = 0; i < sum.size(); ++i) {
    if (BitAt(signs.nonzero, begin + i)) sum[i] += BitAt(signs.negative, begin + i) ? -step : step;
  }
}

template <typename T>
void AddAs(const CompressedTensor& tensor, double factor, MutableTensorView sum, size_t begin) {
  const std::span values(static_cast<T*>(sum.data), sum.size);
  std::visit([&](const auto& form) { AddForm(form, static_cast<T>(factor), values, begin); },
             tensor.form);
}

}  // namespace

size_t BitsPerValue(ValueCoding coding) {
  constexpr std::array<size_t, 6> kBits = {0, 32, 64, 16, 1, 2};
  return kBits.at(static_cast<size_t>(coding));
}

std::vector<CompressedTensor> Absent(const Layout& layout) {
  std::vector<CompressedTensor> tensors;
  tensors.reserve(layout.size());
  for (const TensorSpec& tensor : layout) tensors.push_back({tensor.size(), AbsentForm{}});
  return tensors;
}

CompressedTensor OwningDense(Tensor values) {
  auto owner = std::make_shared<const Tensor>(std::move(values));
  return {owner->size(), DenseForm{owner->view(), owner}};
}

CompressedTensor Replacement(TensorView values, DType dtype) {
  Tensor copy(values.size, dtype);
  Convert(values, copy.mutable_view());
  CompressedTensor replacement = OwningDense(std::move(copy));
  replacement.replaces = true;
  return replacement;
}

SignForm SignsOf(std::span<const float> values, float scale) {
  const size_t words = WordsForBits(values.size());
  SignForm signs = {scale, Bitmap(words), Bitmap(words)};
  kernels::PackSigns(values, signs.nonzero.data(), signs.negative.data());
  return signs;
}

std::vector<uint32_t> SetBits(std::span<const uint64_t> bitmap) {
  std::vector<uint32_t> indices(kernels::CountBits(bitmap) + kernels::kListSlack);
  kernels::ListBits(bitmap, 0, indices.data());
  indices.resize(indices.size() - kernels::kListSlack);
  return indices;
}

SparseForm ToSparse(const SignForm& signs) {
  SparseForm sparse = {SetBits(signs.nonzero), {}, ValueCoding::kSign};
  sparse.values.resize(sparse.indices.size());
  const std::array<float, 2> levels = {signs.scale, -signs.scale};
  std::ranges::transform(sparse.indices, sparse.values.begin(),
                         [&](uint32_t i) { return levels[BitAt(signs.negative, i)]; });
  return sparse;
}

SignForm ToSigns(const SparseForm& sparse, size_t size) {
  const size_t words = WordsForBits(size);
  SignForm signs = {sparse.values.empty() ? 1 : std::fabs(sparse.values[0]), Bitmap(words, 0),
                    Bitmap(words, 0)};
  for (size_t i = 0; i < sparse.indices.size(); ++i) {
    const uint32_t index = sparse.indices[i];
    signs.nonzero[index / 64] |= uint64_t{1} << (index % 64);
    signs.negative[index / 64] |= uint64_t{sparse.values[i] < 0} << (index % 64);
  }
  return signs;
}

void AddTo(const CompressedTensor& tensor, double factor, MutableTensorView sum, size_t begin) {
  CHECK(begin % 64 == 0 && begin + sum.size <= tensor.size &&
        (sum.dtype == DType::kFloat32 || sum.dtype == DType::kFloat64));
  if (sum.dtype == DType::kFloat64) {
    AddAs<double>(tensor, factor, sum, begin);
  } else {
    AddAs<float>(tensor, factor, sum, begin);
  }
}

void ApplyTo(const CompressedTensor& tensor, MutableTensorView weights, size_t begin) {
  if (tensor.kept != 0) {
    Tensor mixed(weights.size, DType::kFloat64);
    AddTo({weights.size, DenseForm{weights, nullptr}}, tensor.kept, mixed.mutable_view());
    AddTo(tensor, 1 - tensor.kept, mixed.mutable_view(), begin);
    Convert(mixed.view(), weights);
  } else if (tensor.replaces) {
    Convert(std::get<DenseForm>(tensor.form).values.Slice(begin, weights.size), weights);
  } else if (IsFloat(weights.dtype)) {
    AddTo(tensor, 1, weights, begin);
  }
}

void Expand(const CompressedTensor& tensor, MutableTensorView out) {
  CHECK_EQ(tensor.size, out.size);
  if (const auto* dense = std::get_if<DenseForm>(&tensor.form)) {
    Convert(dense->values, out);
    return;
  }
  std::array<float, kBlockSize> block;
  for (size_t begin = 0; begin < out.size; begin += kBlockSize) {
    const std::span values(block.data(), std::min(kBlockSize, out.size - begin));
    std::ranges::fill(values, 0.0F);
    AddTo(tensor, 1, MutableView(values), begin);
    Convert(View(values), out.Slice(begin, values.size()));
  }
}

double Peak(const CompressedTensor& tensor) {
  if (const auto* dense = std::get_if<DenseForm>(&tensor.form)) return Peak(dense->values);
  if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) return Peak(View(sparse->values));
  if (const auto* signs = std::get_if<SignForm>(&tensor.form)) return signs->scale;
  return 0;
}

double SquaredNorm(const CompressedTensor& tensor) {
  if (const auto* signs = std::get_if<SignForm>(&tensor.form))
    return double{signs->scale} * signs->scale *
           static_cast<double>(kernels::CountBits(signs->nonzero));
  TensorView values = View(std::span<const float>());
  if (const auto* dense = std::get_if<DenseForm>(&tensor.form)) values = dense->values;
  if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) values = View(sparse->values);
  std::array<double, kBlockSize> block;
  std::array<double, 4> sums = {};
  for (size_t begin = 0; begin < values.size; begin += kBlockSize) {
    const std::span part(block.data(), std::min(kBlockSize, values.size - begin));
    Convert(values.Slice(begin, part.size()), MutableView(part));
    for (size_t i = 0; i < part.size(); ++i) sums[i % sums.size()] += part[i] * part[i];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

size_t HeapBytes(const CompressedTensor& tensor) {
  if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) return sparse->indices.size() * 8;
  if (const auto* signs = std::get_if<SignForm>(&tensor.form)) return signs->nonzero.size() * 16;
  return 0;
}

}  // namespace gradwire
