#include "common/compression/bit_counts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "common/codec/golomb.h"
#include "common/compression/method.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire {
namespace {

double Log2Factorial(size_t n) {
  int sign = 0;  // std::lgamma writes this to a global.
  return lgamma_r(static_cast<double>(n) + 1, &sign) / std::numbers::ln2;
}

}  // namespace

double ListingBits(size_t count, size_t size, size_t bits_per_value) {
  const double positions = Log2Factorial(size) - Log2Factorial(count) - Log2Factorial(size - count);
  return std::max(0.0, positions) + static_cast<double>(count * bits_per_value);
}

std::vector<uint32_t> NonzeroIndices(const CompressedTensor& tensor) {
  if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) return sparse->indices;
  if (const auto* signs = std::get_if<SignForm>(&tensor.form)) return SetBits(signs->nonzero);
  std::vector<uint32_t> indices;
  if (const auto* dense = std::get_if<DenseForm>(&tensor.form)) {
    std::array<double, kBlockSize> block;
    for (size_t begin = 0; begin < tensor.size; begin += kBlockSize) {
      const std::span values(block.data(), std::min(kBlockSize, tensor.size - begin));
      Convert(dense->values.Slice(begin, values.size()), MutableView(values));
      for (size_t i = 0; i < values.size(); ++i) {
        if (values[i] != 0) indices.push_back(static_cast<uint32_t>(begin + i));
      }
    }
  }
  return indices;
}

uint64_t NominalBits(const CompressedTensor& tensor, Method method) {
  return tensor.absent() ? 0 : FindMethod(method)->nominal_bits(tensor);
}

double EstimatedStcBits(size_t count, size_t size) {
  if (count == size) return static_cast<double>(size);
  return ExpectedRiceBits(count, size) + 2 * static_cast<double>(count);
}

double EntropyBits(const CompressedTensor& tensor) {
  if (const auto* dense = std::get_if<DenseForm>(&tensor.form)) {
    return 8 * static_cast<double>(dense->values.bytes().size());
  }
  if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) {
    return ListingBits(sparse->indices.size(), tensor.size, BitsPerValue(sparse->coding));
  }
  if (const auto* signs = std::get_if<SignForm>(&tensor.form)) {
    return ListingBits(kernels::CountBits(signs->nonzero), tensor.size, 1);
  }
  return 0;
}

BitCounts CountBits(std::span<const CompressedTensor> tensors, const Layout& layout, Method method,
                    size_t payload_bytes) {
  BitCounts counts = {.payload_bits = 8 * payload_bytes};
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].absent()) counts.dense_bits += 32 * tensors[i].size;
    counts.nominal_bits += NominalBits(
        tensors[i],
        layout[i].role == Role::kBuffer || tensors[i].replaces ? Method::kNone : method);
    counts.entropy_bits += EntropyBits(tensors[i]);
  }
  return counts;
}

}  // namespace gradwire
