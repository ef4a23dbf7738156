// Showing LibTorch tensors to the client as flat host memory.
#pragma once

#include <optional>
#include <string_view>

#include "ATen/core/Tensor.h"
#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "gradwire/tensor.h"
#include "worker/client/exchange/training_facts.h"

namespace gradwire {

// As PyTorch spells it.
inline std::string_view TypeNameOf(const at::Tensor& tensor) {
  return c10::getDtypeNames(tensor.scalar_type()).first;
}

// The type that a tensor is exchanged as.
inline std::optional<DType> DTypeOf(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided ? client::ExchangedType(TypeNameOf(tensor)) : std::nullopt;
}

inline bool IsDenseFloats(const at::Tensor& tensor) {
  return tensor.defined() && DTypeOf(tensor) && tensor.is_floating_point();
}

// The tensor itself where it is contiguous host memory, and otherwise a copy.
// Requires a tensor that has a DTypeOf.
class Staged {
 public:
  explicit Staged(const at::Tensor& tensor)
      : original_(tensor.detach()), host_(original_.to(at::kCPU).contiguous()) {}

  const at::Tensor& host() const { return host_; }

  MutableTensorView view() const {
    return {host_.data_ptr(), static_cast<size_t>(host_.numel()), DTypeOf(host_).value()};
  }

  void WriteBack() const {
    if (host_.is_same(original_)) return;
    // An expanded tensor repeats its memory, and can be written only through one of the repeats.
    at::Tensor target = original_;
    at::Tensor source = host_;
    for (int64_t d = 0; d < target.dim(); ++d) {
      if (target.stride(d) != 0 || target.size(d) == 0) continue;
      target = target.narrow(d, 0, 1);
      source = source.narrow(d, 0, 1);
    }
    target.copy_(source);
  }

 private:
  at::Tensor original_;
  at::Tensor host_;
};

// A copy of a floating-point tensor, after `change` has worked on its values.
template <typename Change>
absl::StatusOr<at::Tensor> ChangeCopy(const at::Tensor& tensor, Change change) {
  if (!IsDenseFloats(tensor)) return Invalid("this takes a dense floating-point tensor");
  at::Tensor copy = tensor.detach().clone(at::MemoryFormat::Contiguous);
  const Staged staged(copy);
  ABSL_RETURN_IF_ERROR(change(staged.view()));
  staged.WriteBack();
  return copy;
}

}  // namespace gradwire
