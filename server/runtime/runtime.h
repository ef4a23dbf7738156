// What the services of one server share.
#pragma once

#include <memory>

#include "absl/log/log.h"
#include "absl/time/time.h"
#include "server/metrics/metrics.h"
#include "server/runtime/executor.h"
#include "server/runtime/job_table.h"
#include "server/runtime/limits.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/open_streams.h"
#include "server/runtime/token_check.h"
#include "server/storage/store.h"

namespace gradwire::server {

struct Runtime {
  Runtime(const Limits& limits_in, absl::Duration lease_in, size_t threads,
          std::string_view token_in, std::unique_ptr<Store> store_in)
      : limits(limits_in),
        lease(lease_in),
        token(token_in),
        store(std::move(store_in)),
        memory(limits.max_buffered_bytes),
        streams(limits.max_streams),
        jobs(*store, limits, lease),
        executor(threads),
        job_strand(std::make_shared<Strand>(executor)) {}

  // Counts and logs a refusal or failure.
  void Report(const absl::Status& status) {
    if (status.ok() || absl::IsUnavailable(status)) return;
    metrics.CountError(status);
    LOG_EVERY_N_SEC(WARNING, 0.1) << "error: " << status.message();
  }

  const Limits limits;
  const absl::Duration lease;
  const TokenCheck token;
  const std::unique_ptr<Store> store;
  MemoryBudget memory;
  ServerMetrics metrics;
  OpenStreams streams;
  JobTable jobs;
  Executor executor;
  // Runs the calls on `jobs` that use the store.
  const std::shared_ptr<Strand> job_strand;
};

}  // namespace gradwire::server
