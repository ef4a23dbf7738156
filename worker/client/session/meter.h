// The Stats of a group, which all its parts add to, and the reports that its heartbeats carry.
#pragma once

#include <map>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/rpc/traffic.h"
#include "gradwire/stats.h"
#include "gradwire/v1/jobs.pb.h"

namespace gradwire::client {

// Thread-safe.
class Meter {
 public:
  // Spans a call into gradwire. The time between such calls is the user's computation.
  class Busy {
   public:
    explicit Busy(Meter& meter);
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;
    ~Busy();

   private:
    Meter& meter_;
  };

  template <typename Change>
  void Update(Change change) {
    const absl::MutexLock lock(mutex_);
    change(stats_);
  }

  void CountMessage(Direction direction, TrafficKind kind, size_t bytes);
  void CountPayload(Direction direction, const BitCounts& counts);
  Stats Read() const;

  // A report has the mean of the values since the last one.
  void Measure(v1::Measure measure, double value);
  // The measure is the length of all exchanges' residuals together.
  void MeasureResidual(const std::string& exchange, double squared_norm);
  // What has happened since the last call. Empty if that is nothing.
  v1::Report TakeReport();

 private:
  struct Mean {
    double sum = 0;
    double count = 0;
  };

  mutable absl::Mutex mutex_;
  Stats stats_ ABSL_GUARDED_BY(mutex_);
  Stats reported_ ABSL_GUARDED_BY(mutex_);
  std::map<v1::Measure, Mean> measures_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, double> squared_residuals_ ABSL_GUARDED_BY(mutex_);
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time idle_since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
};

}  // namespace gradwire::client
