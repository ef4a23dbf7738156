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
#include "gradwire/publication.h"

namespace gradwire::client {

// A source owns the bytes that `tensors` point to, and changes them only under the mutex.
struct DownloadedVersion {
  mutable absl::Mutex mutex;
  std::optional<uint64_t> number ABSL_GUARDED_BY(mutex);
  std::vector<FollowedTensor> tensors ABSL_GUARDED_BY(mutex);

  void Drop() {
    const absl::MutexLock lock(mutex);
    number.reset();
    tensors.clear();
  }
};

// Which of the model's own tensors the source may lack.
enum class Unsourced : uint8_t { kNone, kBuffers, kAny };

// The place in `model` of each tensor of `source`, which it finds by name, without the parts that
// DistributedDataParallel and torch.compile add. Refuses one that is missing or has another shape.
absl::StatusOr<std::vector<size_t>> MatchTensors(std::span<const ModelTensor> source,
                                                 std::span<const ModelTensor> model,
                                                 Unsourced unsourced);

}  // namespace gradwire::client
