#include "worker/client/publication/downloaded_version.h"

#include <map>
#include <string>
#include <string_view>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/errors.h"

namespace gradwire::client {
namespace {

std::string Unwrapped(std::string_view name) {
  std::vector<std::string_view> parts = absl::StrSplit(name, '.');
  std::erase(parts, "_orig_mod");
  if (parts.size() > 1 && parts[0] == "module") parts.erase(parts.begin());
  return absl::StrJoin(parts, ".");
}

}  // namespace

absl::StatusOr<std::vector<size_t>> MatchTensors(std::span<const ModelTensor> source,
                                                 std::span<const ModelTensor> model,
                                                 Unsourced unsourced) {
  // Tensors that then share a name are matched in order.
  std::multimap<std::string, size_t> unmatched;
  for (size_t i = 0; i < model.size(); ++i) unmatched.emplace(Unwrapped(model[i].name), i);
  std::vector<size_t> places;
  for (const ModelTensor& tensor : source) {
    const auto [found, end] = unmatched.equal_range(Unwrapped(tensor.name));
    if (found == end) return Invalid("the follower's model has no tensor ", Quote(tensor.name));
    const ModelTensor& own = model[places.emplace_back(found->second)];
    if (own.shape != tensor.shape) {
      return Invalid("tensor ", Quote(tensor.name), " has the shape [",
                     absl::StrJoin(own.shape, ", "), "] in the follower's model, but [",
                     absl::StrJoin(tensor.shape, ", "), "] in the published one");
    }
    unmatched.erase(found);
  }
  for (const auto& [name, place] : unmatched) {
    if (unsourced == Unsourced::kAny) break;
    if (unsourced == Unsourced::kBuffers && model[place].role == Role::kBuffer) continue;
    return Invalid("the follower's model has a tensor ", Quote(name),
                   " that is not published; to keep its own values, turn strict off");
  }
  return places;
}

}  // namespace gradwire::client
