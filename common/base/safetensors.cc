#include "common/base/safetensors.h"

#include <array>
#include <deque>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "common/tensor/tensor.h"
#include "nlohmann/json.hpp"

namespace gradwire {

absl::Status WriteSafetensors(const std::string& path, const Layout& layout,
                              std::span<const TensorView> tensors,
                              const std::map<std::string, std::string>& metadata) {
  constexpr std::array kTypeNames = {"F32", "F64", "F16", "BF16", "I64"};
  nlohmann::json header = {{"__metadata__", metadata}};
  // transformers 4 refuses a file without it.
  header["__metadata__"].emplace("format", "pt");
  std::deque<Tensor> converted;
  std::vector<std::string_view> parts(2);
  size_t offset = 0;
  for (size_t i = 0; i < layout.size(); ++i) {
    const TensorSpec& spec = layout[i];
    if (header.contains(spec.name)) {
      return Invalid("safetensors cannot hold a tensor named ", Quote(spec.name));
    }
    TensorView view = tensors[i];
    if (view.dtype != spec.dtype) {
      Convert(view, converted.emplace_back(view.size, spec.dtype).mutable_view());
      view = converted.back().view();
    }
    parts.push_back(view.bytes());
    header[spec.name] = {{"dtype", kTypeNames.at(static_cast<size_t>(spec.dtype))},
                         {"shape", spec.shape},
                         {"data_offsets", {offset, offset + parts.back().size()}}};
    offset += parts.back().size();
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  std::string length;
  AppendFixed<uint64_t>(text.size(), length);
  parts[0] = length;
  parts[1] = text;
  return WriteFileAtomically(path, parts);
}

}  // namespace gradwire
