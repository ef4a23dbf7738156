#include "server/services/move_job.h"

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

absl::Status MoveAll(Runtime& runtime, const std::shared_ptr<Job>& job,
                     const std::vector<std::string>& servers) {
  std::vector<std::string> left = job->shards();
  ABSL_RETURN_IF_ERROR(MirrorTo(runtime, *job, servers));
  for (const auto& part : job->Parts("exchange")) {
    ABSL_RETURN_IF_ERROR(Awaited([&](const auto& done) {
      std::static_pointer_cast<ExchangeHost>(part)->Move(servers, done);
    }));
  }
  ABSL_RETURN_IF_ERROR(Awaited([&](const auto& done) {
    runtime.job_strand->Post([&, done] { done(runtime.jobs.SetShards(*job, servers)); });
  }));
  // A change that was made meanwhile, such as a revocation, has gone to the old list.
  ABSL_RETURN_IF_ERROR(InContext("the job has moved, but a shard has not confirmed it",
                                 Awaited([&](const auto& done) { Mirror(runtime, job, done); })));
  if (left.empty()) return absl::OkStatus();
  left.erase(std::remove_if(left.begin() + 1, left.end(),
                            [&](const std::string& server) {
                              return std::ranges::count(servers, server) > 0;
                            }),
             left.end());
  return InContext("the job has moved, but a copy is left behind",
                   RemoveCopies(runtime, *job, left, servers));
}

}  // namespace

void MoveToShards(Runtime& runtime, const std::shared_ptr<Job>& job,
                  const std::vector<std::string>& servers,
                  std::function<void(const absl::Status&)> done) {
  if (const std::vector<uint32_t> live = job->LiveRanks(SteadyNow()); !live.empty())
    return done(Refused("rank ", live[0], " of job ", Quote(job->name()),
                        " is live; stop the workers first"));
  if (job->moving()) return done(Refused("job ", Quote(job->name()), " is being moved already"));
  job->set_moving(true);
  runtime.shard_executor.Post([&runtime, job, servers, done = std::move(done)] {
    const absl::Status moved = MoveAll(runtime, job, servers);
    job->set_moving(false);
    done(moved);
  });
}

}  // namespace gradwire::server
