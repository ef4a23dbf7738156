// The series of Sinkhorn balancing. They appear when it is first used.
#pragma once

#include "gradwire/sinkhorn.h"
#include "server/metrics/metric_set.h"

namespace gradwire::server {

// Thread-safe.
class RoutingMetrics {
 public:
  explicit RoutingMetrics(MetricSet& set)
      : sweeps_(set.Counter("gradwire_routing_sweeps_total", "Sinkhorn sweeps of all problems.")),
        problems_(set.Counter("gradwire_routing_problems_total", "Problems that were balanced.")),
        failures_(set.Counter("gradwire_routing_unconverged_total",
                              "Problems that stopped at their cap on sweeps.")),
        error_(set.Gauge("gradwire_routing_error", "The last sweep's error in the last problem.")) {
  }

  void CountSweeps(int sweeps) { sweeps_.Increment(sweeps); }

  void CountProblem(double error, bool converged) {
    problems_.Increment();
    failures_.Increment(converged ? 0 : 1);
    error_.Set(error);
  }

 private:
  prometheus::Counter& sweeps_;
  prometheus::Counter& problems_;
  prometheus::Counter& failures_;
  prometheus::Gauge& error_;
};

}  // namespace gradwire::server
