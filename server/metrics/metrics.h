// The server's Prometheus metrics; docs/metrics.md lists them.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "common/compression/bit_counts.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "proto/traffic.h"

namespace gradwire::server {

enum class CodecStage : uint8_t { kDecode, kAggregate, kEncode };

// One job's series. They have a registry of their own, and so vanish with the job. Thread-safe.
class JobMetrics {
 public:
  explicit JobMetrics(std::string job);

  void CountWire(Direction direction, TrafficKind kind, size_t bytes);
  // Bytes, already counted by CountWire, that bring a worker up to date.
  void CountCatchUp(size_t bytes) { catch_up_bits_->Increment(8 * static_cast<double>(bytes)); }
  void CountPayload(Direction direction, const BitCounts& counts);
  void CountRound(std::string_view reason, double seconds);
  void CountLatePush() { late_pushes_->Increment(); }
  void ObserveCodec(CodecStage stage, double seconds);
  void ObserveStore(double seconds) { store_seconds_->Observe(seconds); }
  void SetLiveWorkers(size_t count) { live_workers_->Set(static_cast<double>(count)); }

  const prometheus::Registry& registry() const { return registry_; }

 private:
  struct Counters {
    std::array<prometheus::Counter*, 3> wire_bits;
    prometheus::Counter* payload_bits;
    prometheus::Counter* dense_bits;
    prometheus::Counter* nominal_bits;
    prometheus::Counter* entropy_bits;
  };

  prometheus::Family<prometheus::Counter>& CounterFamily(const char* name, const char* help);
  prometheus::Histogram& AddHistogram(const char* name, const char* help,
                                      const prometheus::Labels& labels);

  const std::string job_;
  prometheus::Registry registry_;
  std::array<Counters, 2> directions_;
  prometheus::Counter* catch_up_bits_;
  prometheus::Counter* rounds_;
  prometheus::Family<prometheus::Counter>* round_closes_;
  prometheus::Counter* late_pushes_;
  prometheus::Histogram* round_seconds_;
  std::array<prometheus::Histogram*, 3> codec_seconds_;
  prometheus::Histogram* store_seconds_;
  prometheus::Gauge* live_workers_;
};

// The series that belong to no job. Thread-safe.
class ServerMetrics {
 public:
  ServerMetrics();

  // Counts a refusal or failure by its cause, which the status code gives.
  void CountError(const absl::Status& status);
  void SetUsage(size_t jobs, uint64_t buffered_bytes);

  // These series and the jobs', in Prometheus's text format.
  std::string Render(std::span<const JobMetrics* const> jobs) const;

 private:
  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>* errors_;
  prometheus::Gauge* jobs_;
  prometheus::Gauge* buffered_bytes_;
};

}  // namespace gradwire::server
