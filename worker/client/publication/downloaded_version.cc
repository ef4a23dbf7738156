#include "worker/client/publication/downloaded_version.h"

#include <algorithm>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "common/base/errors.h"
#include "common/formats/archive.h"
#include "common/publication/version_layout.h"

namespace gradwire::client {
namespace {

// The tensors of a model that have no match yet. Those that share a name are matched in order.
class Unmatched {
 public:
  explicit Unmatched(std::span<const ModelTensor> model) {
    for (size_t i = 0; i < model.size(); ++i)
      places_.emplace(publication::Unwrapped(model[i].name), i);
  }

  std::optional<size_t> Take(std::string_view name) {
    const auto [found, end] = places_.equal_range(publication::Unwrapped(name));
    return found == end ? std::nullopt : std::optional(places_.extract(found).mapped());
  }

  const std::multimap<std::string, size_t>& places() const { return places_; }

 private:
  std::multimap<std::string, size_t> places_;
};

absl::StatusOr<uint32_t> ChecksumAs(experience::ElementType type, size_t place,
                                    const ModelTensor& tensor, const FollowerOptions& options) {
  if (options.checksum_model) return options.checksum_model(place, type);
  if (!options.read_model) {
    return Invalid("the job has frozen the tensor ", Quote(tensor.name),
                   "; set read_model, so that the follower's can be compared with it");
  }
  const experience::Array values = experience::Array::Allocate(type, tensor.shape);
  ABSL_RETURN_IF_ERROR(options.read_model(place, values));
  return Crc32c(values.bytes());
}

// The job may have loaded the same file into another floating-point type.
absl::StatusOr<bool> HasChecksum(const FrozenPlace& frozen, const ModelTensor& tensor,
                                 const FollowerOptions& options) {
  using enum experience::ElementType;
  std::vector types = {tensor.type};
  for (const auto other : {kBFloat16, kFloat32, kFloat16, kFloat64}) {
    if (AsFloatType(tensor.type) && other != tensor.type) types.push_back(other);
  }
  for (const auto type : types) {
    ABSL_ASSIGN_OR_RETURN(const uint32_t checksum, ChecksumAs(type, frozen.place, tensor, options));
    if (checksum == frozen.checksum) return true;
  }
  return false;
}

}  // namespace

absl::StatusOr<std::vector<TensorMatch>> MatchTensors(std::span<const ModelTensor> source,
                                                      std::span<const ModelTensor> model,
                                                      Unsourced unsourced) {
  Unmatched unmatched(model);
  std::vector<TensorMatch> matches;
  for (size_t i = 0; i < source.size(); ++i) {
    if (const auto place = unmatched.Take(source[i].name)) matches.push_back({i, *place});
  }
  for (size_t i = 0; i < source.size(); ++i) {
    for (const std::string& name : source[i].state_names) {
      if (const auto place = unmatched.Take(name)) matches.push_back({i, *place});
    }
  }
  std::ranges::stable_sort(matches, {}, &TensorMatch::source);
  for (size_t i = 0; i < source.size(); ++i) {
    if (!std::ranges::binary_search(matches, i, {}, &TensorMatch::source))
      return Invalid("the follower's model has no tensor ", Quote(source[i].name));
  }
  for (const auto& [from, place] : matches) {
    if (model[place].shape == source[from].shape) continue;
    return Invalid("tensor ", Quote(source[from].name), " has the shape [",
                   absl::StrJoin(model[place].shape, ", "), "] in the follower's model, but [",
                   absl::StrJoin(source[from].shape, ", "), "] in the published one");
  }
  for (const auto& [name, place] : unmatched.places()) {
    if (unsourced == Unsourced::kAny) break;
    if (unsourced == Unsourced::kBuffers && model[place].role == Role::kBuffer) continue;
    return Invalid("the follower's model has a tensor ", Quote(name),
                   " that is not published; to keep its own values, turn strict off");
  }
  return matches;
}

absl::StatusOr<std::vector<FrozenPlace>> MatchFrozen(std::span<const FrozenTensor> frozen,
                                                     std::span<const ModelTensor> model,
                                                     std::span<const TensorMatch> trained,
                                                     bool strict) {
  Unmatched unmatched(model);
  for (const TensorMatch& match : trained) unmatched.Take(model[match.place].name);
  std::vector<FrozenPlace> found;
  const FrozenTensor* missing = nullptr;
  for (const FrozenTensor& tensor : frozen) {
    if (const auto place = unmatched.Take(tensor.name)) {
      found.push_back({*place, tensor.checksum});
    } else if (missing == nullptr) {
      missing = &tensor;
    }
  }
  for (const auto& [name, place] : unmatched.places()) {
    if (missing == nullptr || !strict || model[place].role == Role::kBuffer) continue;
    return Invalid("the follower's model lacks the job's frozen tensor ", Quote(missing->name),
                   ", and has a ", Quote(name),
                   " that the job lacks; load the job's base, or turn strict off");
  }
  return found;
}

absl::Status CheckFrozen(std::span<const FrozenPlace> frozen, std::span<const ModelTensor> model,
                         const FollowerOptions& options) {
  for (const FrozenPlace& tensor : frozen) {
    ABSL_ASSIGN_OR_RETURN(const bool same, HasChecksum(tensor, model[tensor.place], options));
    if (same) continue;
    return Invalid(
        "the frozen tensor ", Quote(model[tensor.place].name),
        " differs from the job's; load the weights that the job's ranks have loaded, or ",
        "if it may differ, give the follower only the trained tensors");
  }
  return absl::OkStatus();
}

}  // namespace gradwire::client
