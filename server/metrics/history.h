// A job's past in a few hundred points, for the status page's plots.
#pragma once

#include <cmath>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace gradwire::server {

// Thread-safe.
class History {
 public:
  struct Point {
    double seconds = 0;  // In which the job had workers.
    double loss = NAN;
    double wire_bits = 0;
    double dense_bits = 0;
  };

  // Keeps a point whenever an interval has passed. When there are too many, every other one goes
  // and the interval doubles.
  void Add(absl::Duration elapsed, Point point) {
    constexpr size_t kMaxPoints = 240;
    const absl::MutexLock lock(mutex_);
    point.seconds = seconds_ += absl::ToDoubleSeconds(elapsed);
    if (!points_.empty() && seconds_ < points_.back().seconds + interval_seconds_) return;
    points_.push_back(point);
    if (points_.size() <= kMaxPoints) return;
    for (size_t i = 0; 2 * i < points_.size(); ++i) points_[i] = points_[2 * i];
    points_.resize(kMaxPoints / 2 + 1);
    interval_seconds_ *= 2;
  }

  std::vector<Point> points() const {
    const absl::ReaderMutexLock lock(mutex_);
    return points_;
  }

 private:
  mutable absl::Mutex mutex_;
  std::vector<Point> points_ ABSL_GUARDED_BY(mutex_);
  double seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  double interval_seconds_ ABSL_GUARDED_BY(mutex_) = 0.5;
};

}  // namespace gradwire::server
