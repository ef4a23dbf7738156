// LibTorch tensors of any element type, as arrays.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "common/base/errors.h"
#include "gradwire/experience.h"

namespace gradwire {

// In the order of ElementType.
inline constexpr std::array kScalarTypes = {at::kBool,          at::kByte,
                                            at::kChar,          at::kShort,
                                            at::kInt,           at::kLong,
                                            at::kHalf,          at::kBFloat16,
                                            at::kFloat,         at::kDouble,
                                            at::kUInt16,        at::kUInt32,
                                            at::kUInt64,        at::kComplexHalf,
                                            at::kComplexFloat,  at::kComplexDouble,
                                            at::kFloat8_e4m3fn, at::kFloat8_e4m3fnuz,
                                            at::kFloat8_e5m2,   at::kFloat8_e5m2fnuz,
                                            at::kFloat8_e8m0fnu};

// The array borrows from a tensor that is added to `hosts`.
inline absl::StatusOr<experience::Array> BorrowArray(const std::string& name,
                                                     const at::Tensor& tensor,
                                                     std::vector<at::Tensor>& hosts) {
  const auto* type = std::ranges::find(kScalarTypes, tensor.scalar_type());
  if (type == kScalarTypes.end() || tensor.layout() != at::kStrided || tensor.is_meta()) {
    return Invalid(Quote(name), " must be a dense tensor of a plain dtype, with data");
  }
  const at::Tensor& host =
      hosts.emplace_back(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous());
  return experience::Array{static_cast<experience::ElementType>(type - kScalarTypes.begin()),
                           host.sizes().vec(), static_cast<const char*>(host.const_data_ptr())};
}

}  // namespace gradwire
