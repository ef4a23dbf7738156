// What a follower's sources of weights share: the model that they are for, and the version that
// they have brought.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/compression.h"
#include "gradwire/publication.h"

namespace gradwire::client {

// A tensor of the follower's model that no version holds, and that must equal the job's.
struct FrozenPlace {
  size_t place;
  uint32_t checksum;
};

// A source owns the bytes that `tensors` point to, and changes them only under the mutex.
struct DownloadedVersion {
  mutable absl::Mutex mutex;
  std::optional<uint64_t> number ABSL_GUARDED_BY(mutex);
  std::vector<FollowedTensor> tensors ABSL_GUARDED_BY(mutex);
  std::vector<FrozenPlace> frozen ABSL_GUARDED_BY(mutex);

  void Drop() {
    const absl::MutexLock lock(mutex);
    number.reset();
    tensors.clear();
  }
};

// Which of the model's own tensors the source may lack.
enum class Unsourced : uint8_t { kNone, kBuffers, kAny };

// A tensor of the source, and its place in the follower's model.
struct TensorMatch {
  size_t source;
  size_t place;

  bool operator==(const TensorMatch&) const = default;
};

// Finds each tensor of `source` in `model` by name, without the parts that wrappers add. The
// matches are in the order of `source`, and a tied tensor has one for each of its names that the
// model has. Refuses a tensor that is missing or has another shape.
absl::StatusOr<std::vector<TensorMatch>> MatchTensors(std::span<const ModelTensor> source,
                                                      std::span<const ModelTensor> model,
                                                      Unsourced unsourced);

// Those of a job's frozen tensors that the model has. If it lacks one, and `strict`, it may have no
// parameter but those and the `trained` ones: that would be a base under other names.
absl::StatusOr<std::vector<FrozenPlace>> MatchFrozen(std::span<const FrozenTensor> frozen,
                                                     std::span<const ModelTensor> model,
                                                     std::span<const TensorMatch> trained,
                                                     bool strict);

// Refuses a model whose tensors lack those checksums in every type.
absl::Status CheckFrozen(std::span<const FrozenPlace> frozen, std::span<const ModelTensor> model,
                         const FollowerOptions& options);

}  // namespace gradwire::client
