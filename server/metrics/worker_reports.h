// What the workers of a job say about themselves with their heartbeats.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/metrics/metrics.h"

namespace gradwire::server {

// Thread-safe.
class WorkerReports {
 public:
  // `metrics` must outlive it.
  explicit WorkerReports(JobMetrics& metrics);

  // Counts the report's increments at once. Refuses times that are negative or not finite.
  absl::Status Add(uint32_t rank, const v1::Report& report);

  // Takes a rank that has left for good out of the means.
  void Forget(uint32_t rank);
  // Sets the gauge of each measure that has changed to the mean of the ranks' last values.
  void Publish();
  // As of the last Publish.
  std::optional<double> Mean(v1::Measure measure) const;

 private:
  struct Values {
    std::map<uint32_t, float> by_rank;
    bool changed = false;
    std::optional<double> mean;
  };

  JobMetrics& metrics_;
  std::array<prometheus::Counter*, 3> seconds_;
  prometheus::Counter& steps_;
  mutable absl::Mutex mutex_;
  std::array<Values, v1::Measure_ARRAYSIZE> measures_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
