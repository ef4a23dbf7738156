#include "server/web/pages.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "common/io/clock.h"

namespace gradwire::server {
namespace {

std::string RenderMetrics(Runtime& runtime) {
  const auto jobs = runtime.jobs.All();
  std::vector<const JobMetrics*> metrics;
  metrics.reserve(jobs.size());
  for (const auto& job : jobs) metrics.push_back(&job->metrics());
  runtime.metrics.SetUsage(jobs.size(), runtime.memory.used_bytes());
  return runtime.metrics.Render(metrics);
}

std::string RenderStatus(const Runtime& runtime) {
  std::string text = "gradwire-server\n";
  for (const auto& job : runtime.jobs.All()) {
    const v1::JobInfo info = job->Describe(SteadyNow());
    absl::StrAppend(&text, "\njob ", info.name(), ": ", info.live_ranks_size(), " of ",
                    info.policy().world_size(), " workers live\n");
    for (const v1::ExchangeInfo& exchange : info.exchanges()) {
      absl::StrAppend(&text, "  ", exchange.name(), ": round ", exchange.version(),
                      exchange.awaited().empty() ? "" : ", awaiting ", exchange.awaited(), "\n");
    }
  }
  return text;
}

}  // namespace

std::vector<Page> MakePages(Runtime& runtime) {
  return {
      {"/metrics", "text/plain; version=0.0.4; charset=utf-8",
       [&runtime] { return RenderMetrics(runtime); }},
      {"/healthz", "text/plain", [] { return "ok\n"; }},
      {"/", "text/plain; charset=utf-8", [&runtime] { return RenderStatus(runtime); }},
  };
}

}  // namespace gradwire::server
