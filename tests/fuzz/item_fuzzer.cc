// What the server and its clients read as replay items, and what users give as edge lists.
#include "absl/log/check.h"
#include "common/experience/advantages.h"
#include "common/experience/fields.h"
#include "common/experience/item_format.h"
#include "gradwire/experience.h"
#include "gradwire/topology.h"

namespace gradwire::experience {
namespace {

void FuzzItem(std::string bytes) {
  Patches patches = {"the elements of some patches", ""};
  DecodeItem(bytes, patches).IgnoreError();
  const absl::StatusOr<Experience> item = DecodeItem(bytes);
  if (!item.ok()) return;
  // An empty array can claim many rows, and splitting it takes memory for each.
  if (const Array* rows = FindArray(*item, "sequences"); rows != nullptr && rows->size() > 0) {
    Split(*item, Packing::kPadded).IgnoreError();
  }
  if (!Schema().Admit(*item).ok()) return;
  for (std::string_view part : PatchesIn(bytes)) CHECK_LE(part.size(), bytes.size());
  Moments moments;
  moments.Add(bytes);
  NormalizeAdvantages(moments.mean, moments.variance(), bytes);
  CHECK_OK(Collate(std::array{*item, DecodeItem(bytes).value()}, Packing::kPadded));
}

}  // namespace
}  // namespace gradwire::experience

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  gradwire::experience::FuzzItem(std::string(bytes));
  gradwire::topology::ParseEdgeList(bytes, 3, size % 2 == 0).IgnoreError();
  return 0;
}
