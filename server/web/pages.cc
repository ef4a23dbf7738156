#include "server/web/pages.h"

#include <string>

#include "common/base/clock.h"
#include "server/web/status_page.h"

namespace gradwire::server {
namespace {

std::string RenderMetrics(Runtime& runtime) {
  const auto jobs = runtime.jobs.All();
  std::vector<const MetricSet*> metrics;
  metrics.reserve(jobs.size());
  for (const auto& job : jobs) {
    job->metrics().SetAwaitedWorkers(AwaitedRanks(job->Describe(SteadyNow())).size());
    job->metrics().PublishSetAside();
    metrics.push_back(&job->metrics());
  }
  runtime.metrics.SetUsage(jobs.size(), runtime.memory.used_bytes(),
                           runtime.whole_memory.used_bytes());
  return runtime.metrics.Render(metrics);
}

}  // namespace

std::vector<Page> MakePages(Runtime& runtime) {
  return {
      {"/metrics", "text/plain; version=0.0.4; charset=utf-8",
       [&runtime] { return RenderMetrics(runtime); }},
      {"/healthz", "text/plain", [] { return "ok\n"; }, /*open=*/true},
      {"/", "text/html; charset=utf-8",
       [&runtime] { return RenderStatusPage(runtime.jobs.All()); }},
  };
}

}  // namespace gradwire::server
