#include "common/round/vectors.h"

#include <cmath>

#include "common/base/errors.h"

namespace gradwire {

absl::Status InTensor(const TensorSpec& tensor, const absl::Status& status) {
  return status.ok() ? status : InContext("tensor " + Quote(tensor.name), status);
}

absl::Status CheckStoredVectors(std::span<const std::string_view> parts, const Layout& layout,
                                size_t count) {
  if (parts.size() != count * layout.size())
    return Damaged("the state has ", parts.size(), " parts, expected ", count * layout.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const size_t bytes = layout[i / count].size() * sizeof(float);
    if (!parts[i].empty() && parts[i].size() != bytes)
      return Damaged("a stored vector has ", parts[i].size(), " bytes, expected ", bytes);
    if (!std::isfinite(Peak(View(parts[i], DType::kFloat32))))
      return Damaged("a stored value is not finite");
  }
  return absl::OkStatus();
}

}  // namespace gradwire
