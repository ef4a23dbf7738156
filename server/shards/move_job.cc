#include "server/shards/move_job.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "server/exchange/exchange_host.h"
#include "server/shards/job_mirror.h"

namespace gradwire::server {
namespace {

// Runs `start`, and waits for the status that it hands on.
template <typename Start>
absl::Status Awaited(Start start) {
  const auto outcome = std::make_shared<std::promise<absl::Status>>();
  start([outcome](const absl::Status& status) { outcome->set_value(status); });
  return outcome->get_future().get();
}

absl::Status MoveAll(Runtime& runtime, Job& job, const std::vector<std::string>& servers) {
  if (const std::vector<uint32_t> live = job.LiveRanks(SteadyNow()); !live.empty())
    return Refused("rank ", live[0], " of job ", Quote(job.name()),
                   " is live; stop the workers first");
  std::vector<std::string> left = job.shards();
  ABSL_RETURN_IF_ERROR(MirrorTo(runtime, job, servers, /*remove=*/false));
  for (const auto& part : job.Parts("exchange")) {
    ABSL_RETURN_IF_ERROR(Awaited([&](const auto& done) {
      std::static_pointer_cast<ExchangeHost>(part)->Move(servers, done);
    }));
  }
  ABSL_RETURN_IF_ERROR(Awaited([&](const auto& done) {
    runtime.job_strand->Post([&, done] { done(runtime.jobs.SetShards(job, servers)); });
  }));
  if (left.empty()) return absl::OkStatus();
  left.erase(std::remove_if(left.begin() + 1, left.end(),
                            [&](const std::string& server) {
                              return std::ranges::count(servers, server) > 0;
                            }),
             left.end());
  return InContext("the job has moved, but a copy is left behind",
                   MirrorTo(runtime, job, left, /*remove=*/true));
}

}  // namespace

void MoveToShards(Runtime& runtime, const std::shared_ptr<Job>& job,
                  const std::vector<std::string>& servers,
                  std::function<void(const absl::Status&)> done) {
  runtime.shard_executor.Post(
      [&runtime, job, servers, done = std::move(done)] { done(MoveAll(runtime, *job, servers)); });
}

}  // namespace gradwire::server
