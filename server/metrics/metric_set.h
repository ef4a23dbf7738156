// The series that carry one value of the label training_job.
#pragma once

#include <array>
#include <atomic>
#include <string>

#include "common/rpc/traffic.h"
#include "gradwire/v1/jobs.pb.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"

namespace gradwire::server {

// A series appears when it is first asked for, and lives as long as the set. Thread-safe.
class MetricSet {
 public:
  explicit MetricSet(std::string job) : labels_{{"training_job", std::move(job)}} {}

  prometheus::Counter& Counter(const char* name, const char* help,
                               const prometheus::Labels& labels = {});
  prometheus::Gauge& Gauge(const char* name, const char* help,
                           const prometheus::Labels& labels = {});
  prometheus::Histogram& Durations(const char* name, const char* help,
                                   const prometheus::Labels& labels = {});
  prometheus::Histogram& Versions(const char* name, const char* help,
                                  const prometheus::Labels& labels);
  // Requires a known measure.
  prometheus::Gauge& MeasureGauge(v1::Measure measure);

  void CountWire(Direction direction, TrafficKind kind, uint64_t bytes);
  double WireBits(Direction direction, TrafficKind kind) const;

  const prometheus::Registry& registry() const { return registry_; }

 private:
  const prometheus::Labels labels_;
  prometheus::Registry registry_;
  std::array<std::array<std::atomic<prometheus::Counter*>, kTrafficKinds>, 2> wire_bits_ = {};
};

}  // namespace gradwire::server
