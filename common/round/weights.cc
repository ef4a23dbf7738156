#include "common/round/weights.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/codec/payload.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire {

absl::Status CheckFitsLayout(const Layout& layout, std::span<const MutableTensorView> tensors) {
  if (tensors.size() != layout.size()) {
    return Invalid("there are ", tensors.size(), " tensors, expected ", layout.size());
  }
  for (size_t i = 0; i < layout.size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckFits(layout[i], tensors[i]));
  }
  return absl::OkStatus();
}

absl::StatusOr<Weights> Weights::FromModel(const Layout& layout,
                                           std::span<const MutableTensorView> model) {
  ABSL_RETURN_IF_ERROR(CheckFitsLayout(layout, model));
  Weights weights;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (!std::isfinite(weights.bounds_.emplace_back(Peak(model[i])))) {
      return Invalid("tensor ", Quote(layout[i].name), ": a value is not finite");
    }
    Convert(model[i],
            weights.tensors_.emplace_back(model[i].size, HeldAs(model[i].dtype)).mutable_view());
  }
  return weights;
}

absl::StatusOr<Weights> Weights::Decode(const Layout& layout, std::string_view payload) {
  ABSL_ASSIGN_OR_RETURN(const auto tensors, DecodePayload(payload, layout));
  Weights weights;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (tensors[i].absent()) return Damaged("the weights lack tensor ", Quote(layout[i].name));
    weights.bounds_.push_back(Peak(tensors[i]));
    Expand(tensors[i],
           weights.tensors_.emplace_back(tensors[i].size, HeldAs(layout[i].dtype)).mutable_view());
  }
  return weights;
}

void Weights::Apply(std::span<const CompressedTensor> result) {
  for (size_t i = 0; i < result.size(); ++i) {
    AddTo(result[i], 1, tensors_[i].mutable_view());
    // A rounded sum moves by at most twice what was added.
    bounds_[i] += 2 * Peak(result[i]);
  }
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

void Weights::CopyTo(std::span<const MutableTensorView> model) const {
  for (size_t i = 0; i < model.size(); ++i) Convert(tensors_[i].view(), model[i]);
}

void Weights::CopyChanged(std::span<const CompressedTensor> result,
                          std::span<const MutableTensorView> model) const {
  for (size_t i = 0; i < model.size(); ++i) {
    const auto* sparse = std::get_if<SparseForm>(&result[i].form);
    if (sparse != nullptr && model[i].dtype == DType::kFloat32) {
      const auto* from = static_cast<const float*>(tensor(i).data);
      auto* to = static_cast<float*>(model[i].data);
      for (uint32_t j : sparse->indices) to[j] = from[j];
    } else if (sparse != nullptr && sparse->indices.size() < model[i].size / 32) {
      for (uint32_t j : sparse->indices) Convert(tensor(i).Slice(j, 1), model[i].Slice(j, 1));
    } else if (!result[i].absent()) {
      Convert(tensor(i), model[i]);
    }
  }
}

std::string Weights::Encode() const {
  std::vector<CompressedTensor> dense;
  dense.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) {
    dense.push_back({tensor.size(), DenseForm{tensor.view(), nullptr}});
  }
  return EncodePayload(dense);
}

uint32_t Weights::Checksum() const {
  uint32_t crc = 0;
  for (const Tensor& tensor : tensors_) crc = kernels::ExtendCrc32c(crc, tensor.view().bytes());
  return crc;
}

}  // namespace gradwire
