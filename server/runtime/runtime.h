// What the services of one server share.
#pragma once

#include <atomic>
#include <memory>

#include "absl/log/log.h"
#include "absl/time/time.h"
#include "common/rpc/stream_host.h"
#include "gradwire/group_options.h"
#include "server/access/access.h"
#include "server/config/limits.h"
#include "server/config/options.h"
#include "server/jobs/job_table.h"
#include "server/metrics/metrics.h"
#include "server/runtime/executor.h"
#include "server/runtime/memory_budget.h"
#include "server/storage/store.h"

namespace gradwire::server {

// How this server, as a job's leader, makes itself known to its shards. Thread-safe.
class ShardCredentials {
 public:
  explicit ShardCredentials(const ServerOptions& options);

  void SetToken(const std::string& token);
  Security Get() const;

 private:
  mutable absl::Mutex mutex_;
  Security security_ ABSL_GUARDED_BY(mutex_);
};

struct Runtime : StreamHost {
  Runtime(const ServerOptions& options, std::unique_ptr<Store> store_in)
      : StreamHost(options.limits.max_streams),
        limits(options.limits),
        lease(absl::Seconds(options.lease_seconds)),
        idle_after(absl::Seconds(options.idle_seconds)),
        needs_client_certificate(!options.tls_client_ca.empty()),
        insecure(options.insecure),
        threads(static_cast<int>(options.threads)),
        store(std::move(store_in)),
        whole_memory(limits.max_memory_bytes,
                     [this](const MemoryBudget& budget) { return EvictOne(budget); }),
        memory(whole_memory, limits.max_buffered_bytes, "--max-buffered-bytes"),
        replay_memory(whole_memory, limits.max_replay_bytes, "--max-replay-bytes"),
        jobs(*store, limits, lease),
        identities(*store),
        audit(options.audit_log.empty() && !options.state_dir.empty()
                  ? options.state_dir + "/" + kAuditLogFile
                  : options.audit_log),
        shard_credentials(options),
        executor(options.threads, buffers),
        bulk_executor(options.threads, buffers),
        solver_executor((options.threads + 1) / 2, buffers),
        shard_executor(1, buffers),
        job_strand(std::make_shared<Strand>(executor)) {}

  absl::StatusOr<std::shared_ptr<Access>> AuthenticateAccess(
      const grpc::ServerContextBase& context) {
    return Access::Authenticate(context, identities, jobs, audit);
  }
  absl::StatusOr<std::shared_ptr<Caller>> Authenticate(
      const grpc::ServerContextBase& context) override {
    return AuthenticateAccess(context);
  }
  void ReportStranger(const grpc::ServerContextBase& context, std::string_view method,
                      const absl::Status& status) override;

  // Counts and logs a refusal or failure.
  void Report(const absl::Status& status) override {
    if (status.ok() || absl::IsUnavailable(status) || absl::IsCancelled(status) ||
        absl::IsOutOfRange(status))
      return;
    metrics.CountError(status);
    LOG_EVERY_N_SEC(WARNING, 0.1) << "error: " << status.message();
  }

  // Frees the ranks of the sites that have no token any more.
  void FreeRanksOfRevoked();

  // Moves to disk the part within `budget` that has been unused for longest, if any can go.
  MemoryBudget::Reclaimed EvictOne(const MemoryBudget& budget);

  const Limits limits;
  const absl::Duration lease;
  const absl::Duration idle_after;
  const bool needs_client_certificate;
  const bool insecure;
  const int threads;
  const std::unique_ptr<Store> store;
  MemoryBudget whole_memory;
  MemoryBudget memory;
  MemoryBudget replay_memory;
  ServerMetrics metrics;
  JobTable jobs;
  Identities identities;
  AuditLog audit;
  ShardCredentials shard_credentials;
  std::atomic<bool> stopping = false;
  // Tables, publications and slices run on `bulk_executor`, and whole matrices and backups on
  // `solver_executor`, so that they cannot starve a round.
  Executor executor;
  Executor bulk_executor;
  Executor solver_executor;
  Executor shard_executor;  // For what waits for other servers.
  // Runs the calls on `jobs` that use the store.
  const std::shared_ptr<Strand> job_strand;
};

}  // namespace gradwire::server
