#include "server/routing/group_sweeps.h"

#include "absl/status/status_macros.h"
#include "proto/convert.h"
#include "server/routing/routing_metrics.h"

namespace gradwire::server {
namespace {

// The ranks decide from the same sums, by the same rule, that a problem is finished.
void CountSweep(const sinkhorn::Share& all, RoutingMetrics& metrics) {
  const sinkhorn::Terms& terms = all.terms;
  for (size_t begin = 0; begin < all.values.size(); begin += terms.experts) {
    const std::span log_masses(&all.values[begin], terms.experts);
    const double error =
        sinkhorn::BalanceError(log_masses, sinkhorn::RealTokens(log_masses, all.tokens));
    metrics.CountSweeps(1);
    if (error <= terms.tolerance || terms.step + 1 >= terms.max_sweeps) {
      metrics.CountProblem(error, error <= terms.tolerance);
    }
  }
}

}  // namespace

Rendezvous::Conclude ConcludeRoutingSteps(MetricSet& metrics) {
  return
      [routing = RoutingMetrics(metrics)](
          std::span<const v1::MeetRequest> requests) mutable -> absl::StatusOr<v1::MeetResponse> {
        std::vector<sinkhorn::Share> shares;
        for (const v1::MeetRequest& request : requests) {
          ABSL_ASSIGN_OR_RETURN(shares.emplace_back(), FromProto(request.share()));
        }
        ABSL_ASSIGN_OR_RETURN(const sinkhorn::Share all, sinkhorn::Combine(shares));
        if (all.terms.combination == sinkhorn::Combination::kSweep) CountSweep(all, routing);
        v1::MeetResponse response;
        response.mutable_share()->set_tokens(all.tokens);
        response.mutable_share()->mutable_values()->Assign(all.values.begin(), all.values.end());
        return response;
      };
}

}  // namespace gradwire::server
