#include "common/round/weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/codec/payload.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire {
namespace {

// The terms that these entries of a float32 tensor have in its HashOf.
uint32_t HashEntries(TensorView tensor, std::span<const uint32_t> indices) {
  constexpr size_t kAhead = 32;
  const auto* values = static_cast<const float*>(tensor.data);
  uint32_t sum = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (i + kAhead < indices.size()) __builtin_prefetch(&values[indices[i + kAhead]], 1);
    sum += kernels::HashWord(std::bit_cast<uint32_t>(values[indices[i]]), indices[i]);
  }
  return sum;
}

uint32_t CrcOfWords(std::span<const uint32_t> words) {
  return kernels::ExtendCrc32c(0,
                               {reinterpret_cast<const char*>(words.data()), words.size_bytes()});
}

// The largest magnitude that a weight of this type may have.
double WeightLimit(DType dtype) { return IsFloat(dtype) ? LargestFinite(dtype) : INFINITY; }

// Integers never take part in a sum, and so need no bound.
double BoundOf(TensorView weights) { return IsFloat(weights.dtype) ? Peak(weights) : 0; }

template <typename T>
size_t DropOverflowsAs(TensorView weights, double limit, CompressedTensor& result) {
  const auto overflows = [&](size_t index, T step) {
    return !(std::fabs(static_cast<const T*>(weights.data)[index] + step) <= limit) && step != 0;
  };
  if (const auto* signs = std::get_if<SignForm>(&result.form)) result.form = ToSparse(*signs);
  if (auto* sparse = std::get_if<SparseForm>(&result.form)) {
    SparseForm kept = {.coding = sparse->coding};
    for (size_t i = 0; i < sparse->indices.size(); ++i) {
      if (overflows(sparse->indices[i], sparse->values[i])) continue;
      kept.indices.push_back(sparse->indices[i]);
      kept.values.push_back(sparse->values[i]);
    }
    std::swap(*sparse, kept);
    return kept.indices.size() - sparse->indices.size();
  }
  Tensor steps(weights.size, weights.dtype);
  Expand(result, steps.mutable_view());
  size_t dropped = 0;
  T* const step = static_cast<T*>(steps.mutable_view().data);
  for (size_t i = 0; i < weights.size; ++i) {
    if (!overflows(i, step[i])) continue;
    step[i] = 0;
    ++dropped;
  }
  if (dropped > 0) result = OwningDense(std::move(steps));
  return dropped;
}

}  // namespace

CompressedTensor WeightsRecord(TensorView weights) {
  const auto exact = [](float weight) { return (std::bit_cast<uint32_t>(weight) & 0xffffU) == 0; };
  if (weights.dtype != DType::kFloat32 ||
      !std::ranges::all_of(std::span(static_cast<const float*>(weights.data), weights.size), exact))
    return {weights.size, DenseForm{weights, nullptr}};
  Tensor narrow(weights.size, DType::kBFloat16);
  Convert(weights, narrow.mutable_view());
  return OwningDense(std::move(narrow));
}

absl::StatusOr<std::vector<CompressedTensor>> DecodeWeights(const Layout& layout,
                                                            std::string_view payload) {
  ABSL_ASSIGN_OR_RETURN(auto tensors, DecodePayload(payload, layout));
  for (size_t i = 0; i < layout.size(); ++i) {
    if (tensors[i].absent()) return Damaged("the weights lack tensor ", Quote(layout[i].name));
  }
  return tensors;
}

uint32_t HashOf(TensorView weights) {
  const size_t words = weights.bytes().size() / sizeof(uint32_t);
  const size_t covered = words * sizeof(uint32_t) / ByteWidth(weights.dtype);
  return kernels::SumOfHashes(weights.data, words) +
         HashOfPart(weights.Slice(covered, weights.size - covered), covered);
}

uint32_t HashOfPart(TensorView part, size_t begin) {
  const size_t first = begin * ByteWidth(part.dtype) / sizeof(uint32_t);
  const std::string_view bytes = part.bytes();
  uint32_t sum = 0;
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, &bytes[at], std::min(sizeof(word), bytes.size() - at));
    sum += kernels::HashWord(word, first + at / sizeof(word));
  }
  return sum;
}

uint32_t BaseChecksumOf(std::span<const uint32_t> hashes) { return CrcOfWords(hashes); }

uint32_t ChainChecksum(uint32_t before, uint32_t digest) {
  return CrcOfWords(std::array{before, digest});
}

absl::StatusOr<Weights> Weights::FromModel(const Layout& layout,
                                           std::span<const MutableTensorView> model) {
  Weights weights;
  weights.hashes_.resize(layout.size());
  for (size_t i = 0; i < layout.size(); ++i) {
    if (!std::isfinite(weights.bounds_.emplace_back(BoundOf(model[i])))) {
      return Invalid("tensor ", Quote(layout[i].name), ": a value is not finite");
    }
    Convert(model[i],
            weights.tensors_.emplace_back(model[i].size, HeldAs(layout[i].dtype)).mutable_view());
  }
  return weights;
}

absl::StatusOr<Weights> Weights::Decode(const Layout& layout, std::string_view payload) {
  ABSL_ASSIGN_OR_RETURN(const auto tensors, DecodeWeights(layout, payload));
  return FromRecords(layout, tensors);
}

Weights Weights::FromRecords(const Layout& layout, std::span<const CompressedTensor> records) {
  Weights weights;
  weights.hashes_.resize(layout.size());
  for (size_t i = 0; i < layout.size(); ++i) {
    weights.bounds_.push_back(IsFloat(layout[i].dtype) ? Peak(records[i]) : 0);
    Expand(records[i],
           weights.tensors_.emplace_back(records[i].size, HeldAs(layout[i].dtype)).mutable_view());
  }
  return weights;
}

absl::StatusOr<Weights> Weights::FromTensors(std::vector<Tensor> tensors) {
  Weights weights;
  weights.hashes_.resize(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (!std::isfinite(weights.bounds_.emplace_back(BoundOf(tensor.view()))))
      return Damaged("a weight is not finite");
  }
  weights.tensors_ = std::move(tensors);
  return weights;
}

void Weights::Apply(std::span<const CompressedTensor> result) {
  for (size_t i = 0; i < result.size(); ++i) {
    if (result[i].absent()) continue;
    const auto* sparse = std::get_if<SparseForm>(&result[i].form);
    if (sparse != nullptr && sparse->indices.empty()) continue;
    std::optional<uint32_t>& hash = hashes_[i];
    if (sparse == nullptr || tensor(i).dtype != DType::kFloat32) hash.reset();
    if (hash) *hash -= HashEntries(tensor(i), sparse->indices);
    ApplyTo(result[i], tensors_[i].mutable_view());
    if (hash) *hash += HashEntries(tensor(i), sparse->indices);
    // A rounded sum moves by at most twice what was added.
    bounds_[i] = result[i].replaces ? BoundOf(tensor(i)) : bounds_[i] + 2 * Peak(result[i]);
  }
}

size_t Weights::DropOverflows(const Layout& layout, std::span<CompressedTensor> result) const {
  size_t dropped = 0;
  for (size_t i = 0; i < result.size(); ++i) {
    const double limit = WeightLimit(layout[i].dtype);
    // No step of a result matters next to the largest float32 or float64.
    if (limit >= FLT_MAX || result[i].absent() || result[i].replaces ||
        bounds_[i] + Peak(result[i]) < limit)
      continue;
    dropped += tensor(i).dtype == DType::kFloat64
                   ? DropOverflowsAs<double>(tensor(i), limit, result[i])
                   : DropOverflowsAs<float>(tensor(i), limit, result[i]);
  }
  return dropped;
}

Update Weights::ChangeOf(size_t index, TensorView values) const {
  return {.values = values, .base = tensor(index), .base_bound = bounds_[index]};
}

bool Weights::Resembles(size_t index, TensorView values, uint64_t turn) const {
  constexpr size_t kParts = 64;
  const TensorView own = tensor(index);
  if (values.dtype != own.dtype) return false;
  // A small tensor is compared whole.
  const size_t count = std::min(own.size, std::max(kBlockSize, own.size / kParts + 1));
  const size_t begin = std::min(own.size - count, turn % kParts * (own.size / kParts + 1));
  return values.Slice(begin, count).bytes() == own.Slice(begin, count).bytes();
}

std::string Weights::Encode() const {
  std::vector<CompressedTensor> dense;
  dense.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) dense.push_back(WeightsRecord(tensor.view()));
  return EncodePayload(dense);
}

uint32_t Weights::BaseChecksum() {
  std::vector<uint32_t> hashes;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (!hashes_[i]) hashes_[i] = HashOf(tensor(i));
    hashes.push_back(*hashes_[i]);
  }
  return BaseChecksumOf(hashes);
}

uint32_t Weights::Checksum() const {
  uint32_t crc = 0;
  for (const Tensor& tensor : tensors_) crc = kernels::ExtendCrc32c(crc, tensor.view().bytes());
  return crc;
}

}  // namespace gradwire
