// Runs one table of a job: gives it a strand and a log, holds the samples that wait, and counts.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "common/rpc/chunks.h"
#include "server/replay/table_log.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

struct TableAnswer {
  v1::UseResponse head;
  std::vector<SharedBytes> items = {};
  bool patches_first = false;  // Whether the client allows that.
};

struct TableCall {
  const void* stream;  // Identifies the call for Withdraw.
  Whole<v1::UseRequest> request;
  MemoryBudget::Reservation memory;
  std::function<void(absl::StatusOr<TableAnswer>)> answer;
};

// Thread-safe; no call but Recover blocks.
class TableHost : public JobPart, public std::enable_shared_from_this<TableHost> {
 public:
  // Adds the table if it is new.
  static absl::StatusOr<std::shared_ptr<TableHost>> Find(Runtime& runtime,
                                                         const std::shared_ptr<Job>& job,
                                                         const std::string& name);
  static absl::Status Recover(Runtime& runtime);

  TableHost(Runtime& runtime, std::shared_ptr<Job> job, std::string name);

  void Handle(TableCall call);
  void Withdraw(const void* stream);

  void Tick(bool idle) override;
  void Close(const absl::Status& status) override;
  void Describe(v1::JobInfo& info) const override;

 private:
  struct Waiting {
    TableCall call;
    absl::Time since;
  };

  struct Series {
    Series(MetricSet& set, const std::string& table);

    prometheus::Gauge &items, &bytes, &limit_items, &limit_bytes, &waiting;
    prometheus::Counter &appended, &sampled, &evicted, &waits, &wait_seconds;
  };

  // These run on the strand.
  absl::Status OpenLog();
  absl::StatusOr<TableAnswer> Serve(const Whole<v1::UseRequest>& request);
  absl::StatusOr<v1::Changed> ApplyChange(const v1::Change& change, std::string_view payload);
  void ServeWaiting();
  v1::TableInfo Info() const;
  void Publish();

  Runtime& runtime_;
  const std::shared_ptr<Job> job_;
  const std::string name_;
  const std::shared_ptr<Strand> strand_;
  Series series_;
  std::atomic<bool> wants_tick_ = false;

  // Used on the strand alone.
  Table table_;
  std::optional<TableLog> log_;
  std::list<Waiting> waiting_;
};

}  // namespace gradwire::server
