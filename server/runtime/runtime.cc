#include "server/runtime/runtime.h"

#include <grpcpp/server_context.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "common/base/clock.h"
#include "server/runtime/hosted_part.h"

namespace gradwire::server {

ShardCredentials::ShardCredentials(const ServerOptions& options) {
  security_.tls = !options.tls_cert.empty();
  if (security_.tls) security_.tls_ca = options.tls_ca;
  if (options.tls_client_ca.empty()) return;
  security_.tls_cert = options.tls_cert;
  security_.tls_key = options.tls_key;
}

void ShardCredentials::SetToken(const std::string& token) {
  const absl::MutexLock lock(mutex_);
  security_.token = token;
}

Security ShardCredentials::Get() const {
  const absl::MutexLock lock(mutex_);
  return security_;
}

void Runtime::ReportStranger(const grpc::ServerContextBase& context, std::string_view method,
                             const absl::Status& status) {
  Report(status);
  audit.Write({.event = kRefusal,
               .address = context.peer(),
               .detail = absl::StrCat(method, ": ", status.message())});
}

void Runtime::FreeRanksOfRevoked() {
  std::vector<v1::Identity> sites = identities.Sites();
  if (identities.has_worker_token()) {
    for (const auto& job : jobs.All()) {
      v1::Identity& workers = sites.emplace_back();
      workers.set_name(kAllWorkers);
      workers.set_job(job->name());
    }
  }
  jobs.FreeRanksOfOthersThan(sites);
}

MemoryBudget::Reclaimed Runtime::EvictOne(const MemoryBudget& budget) {
  auto otherwise = MemoryBudget::Reclaimed::kNothing;
  struct Candidate {
    bool attended;
    absl::Time last_used;
    std::shared_ptr<HostedPart> part;
  };
  const absl::Time now = SteadyNow();
  std::vector<Candidate> candidates;
  for (const auto& job : jobs.All()) {
    const bool attended = !job->LiveRanks(now).empty();
    for (const auto& part : job->Parts()) {
      auto hosted = std::dynamic_pointer_cast<HostedPart>(part);
      if (!hosted || !hosted->HoldsMemoryOf(budget)) continue;
      // Workers whose link has dropped are given a lease in which to come back.
      if (!attended && job->membership().MayReturn(now)) {
        otherwise = MemoryBudget::Reclaimed::kNothingYet;
        continue;
      }
      if (attended && now - hosted->last_used() < lease) continue;
      candidates.push_back({attended, hosted->last_used(), std::move(hosted)});
    }
  }
  std::ranges::sort(candidates, {},
                    [](const Candidate& c) { return std::tuple(c.attended, c.last_used); });
  const auto evict = [](const Candidate& c) { return c.part->TryEvict(c.attended); };
  return std::ranges::any_of(candidates, evict) ? MemoryBudget::Reclaimed::kSome : otherwise;
}

}  // namespace gradwire::server
