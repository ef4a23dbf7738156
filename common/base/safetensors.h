// Writing weights in the safetensors format, which PyTorch and most other tools read.
#pragma once

#include <map>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "gradwire/tensor.h"

namespace gradwire {

// Writes one tensor for each entry of `layout`, rounded to that entry's type, atomically.
absl::Status WriteSafetensors(const std::string& path, const Layout& layout,
                              std::span<const TensorView> tensors,
                              const std::map<std::string, std::string>& metadata);

}  // namespace gradwire
