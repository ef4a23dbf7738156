// Whatever decodes must be safe to use, and must survive being encoded again.
#include "absl/log/check.h"
#include "common/base/bytes.h"
#include "common/compression/bit_counts.h"
#include "common/publication/changes.h"
#include "tests/support/tensors.h"

namespace gradwire {
namespace {

void FuzzPayload(std::string_view bytes) {
  // The first two shapes are those of the golden files, which are the seeds.
  for (const Layout& layout :
       {LayoutOf({300}), Layout{{"m", {48, 80}, DType::kFloat32}},
        Layout{{"wide", {2, 1 << 29}, DType::kFloat32}}, LayoutOf({0, 1, 70}),
        Layout{{"t", {3}, DType::kFloat64}}, Layout{{"b", {3}, DType::kBool, Role::kBuffer}}}) {
    const auto tensors = DecodePayload(bytes, layout);
    if (!tensors.ok()) continue;
    CountBits(*tensors, layout, Method::kStc, bytes.size());
    const std::string golomb = EncodePayload(*tensors);
    const auto twice = DecodePayload(golomb, layout);
    CHECK_OK(twice);
    const std::string coded = EncodeWithContexts(*twice, layout);
    const auto thrice = DecodePayload(coded, layout);
    CHECK_OK(thrice);
    CHECK(coded.size() <= golomb.size() && EncodePayload(*thrice) == EncodePayload(*twice));
    for (size_t i = 0; i < layout.size(); ++i)
      CHECK(layout[i].size() > 10000 || ValuesOf((*twice)[i]) == ValuesOf((*tensors)[i]));
  }
}

void FuzzChanges(std::string_view bytes) {
  using experience::ElementType;
  static const auto kLayout = publication::VersionLayout::Create(
      {{"a", {9000}, ElementType::kBFloat16}, {"b", {70}, ElementType::kInt64}});
  const std::string before(kLayout->bytes(), '=');
  std::string version = before;
  std::string payload = "\1";
  AppendVarint(bytes.size(), payload);
  payload += bytes;
  if (!ApplyChanges(*kLayout, payload, 0, version.data(), 1).ok()) CHECK(version == before);
}

}  // namespace
}  // namespace gradwire

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gradwire::FuzzPayload({reinterpret_cast<const char*>(data), size});
  gradwire::FuzzChanges({reinterpret_cast<const char*>(data), size});
  return 0;
}
