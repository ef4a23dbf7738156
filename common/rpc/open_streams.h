// The streams in progress, so that their number is bounded and a shutdown can end them all.
#pragma once

#include <memory>
#include <set>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "common/base/errors.h"

namespace gradwire {

class Endable {
 public:
  virtual ~Endable() = default;
  // May be called from any thread, any number of times. The first status counts.
  virtual void End(const absl::Status& status) = 0;
  // An error once its caller's identity has been revoked.
  virtual absl::Status CheckNotRevoked() const = 0;
};

// Thread-safe.
class OpenStreams {
 public:
  explicit OpenStreams(size_t limit) : limit_(limit) {}

  absl::Status Add(std::shared_ptr<Endable> stream) {
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(ended_);
    if (streams_.size() >= limit_)
      return OverLimit("the server is at its --max-streams of ", limit_);
    streams_.insert(std::move(stream));
    return absl::OkStatus();
  }

  void Remove(const std::shared_ptr<Endable>& stream) {
    const absl::MutexLock lock(mutex_);
    streams_.erase(stream);
  }

  void EndRevoked() {
    std::set<std::shared_ptr<Endable>> streams;
    {
      const absl::MutexLock lock(mutex_);
      streams = streams_;
    }
    for (const auto& stream : streams) {
      if (const absl::Status allowed = stream->CheckNotRevoked(); !allowed.ok())
        stream->End(allowed);
    }
  }

  // Ends the present streams and refuses later ones.
  void EndAll(const absl::Status& status) {
    std::set<std::shared_ptr<Endable>> streams;
    {
      const absl::MutexLock lock(mutex_);
      ended_ = status;
      streams.swap(streams_);
    }
    for (const auto& stream : streams) stream->End(status);
  }

 private:
  const size_t limit_;
  absl::Mutex mutex_;
  std::set<std::shared_ptr<Endable>> streams_ ABSL_GUARDED_BY(mutex_);
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire
