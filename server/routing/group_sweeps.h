// The server's part in routing over a group: it combines the ranks' per-expert numbers, and keeps
// nothing from one step to the next.
#pragma once

#include "server/meetings/rendezvous.h"
#include "server/metrics/metric_set.h"

namespace gradwire::server {

// `metrics` must outlive the result.
Rendezvous::Conclude ConcludeRoutingSteps(MetricSet& metrics);

}  // namespace gradwire::server
