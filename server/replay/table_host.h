// Runs one table of a job: moves it between memory and its log, holds the calls that wait, and
// counts.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "common/rpc/chunks.h"
#include "server/replay/pass_learners.h"
#include "server/replay/table_log.h"
#include "server/runtime/hosted_part.h"

namespace gradwire::server {

struct TableAnswer {
  v1::UseResponse head;
  std::vector<SharedBytes> items = {};
};

struct TableCall {
  const void* stream;  // Identifies the call for Withdraw.
  Whole<v1::UseRequest> request;
  MemoryBudget::Reservation memory;
  std::function<void(absl::StatusOr<TableAnswer>)> answer;
};

// Thread-safe; no call but Recover blocks.
class TableHost : public HostedPart {
 public:
  // Adds the table if it is new.
  static absl::StatusOr<std::shared_ptr<TableHost>> Find(Runtime& runtime,
                                                         const std::shared_ptr<Job>& job,
                                                         const std::string& name);
  static absl::Status Recover(Runtime& runtime);

  TableHost(Runtime& runtime, const std::shared_ptr<Job>& job, std::string name);

  void Handle(TableCall call);
  void Withdraw(const void* stream);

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
    prometheus::Gauge &groups, &waiting_appends;
    prometheus::Counter &taken_groups, &stale_groups;
    prometheus::Histogram& staleness;
  };

  bool WantsTicks() const override { return !waiting_.empty(); }
  void OnTick() override { ServeWaiting(); }
  void OnClose(const absl::Status& status) override;
  absl::StatusOr<bool> Read() override;
  bool InUse(bool /*attended*/) const override { return !waiting_.empty(); }
  absl::Status Spill() override { return log_->Rewrite(*table_); }
  void Drop(const absl::Status& status) override;

  absl::StatusOr<TableAnswer> Serve(const Whole<v1::UseRequest>& request);
  absl::StatusOr<v1::Changed> ApplyChange(const v1::Change& change, std::string_view payload);
  absl::StatusOr<Selection> Take(const v1::Change& change);
  absl::StatusOr<v1::Changed> BeginPass(v1::Change change);
  void CountTaken(const v1::Changed& outcome);
  // Whether the request is to wait, and not to fail, with that status.
  bool Waits(const v1::UseRequest& request, const absl::Status& status) const;
  void ServeWaiting();
  v1::TableInfo Info() const;
  void Publish();

  const std::string name_;
  Series series_;

  // Used on the strand alone. The first two are set while the table is in memory.
  std::optional<Table> table_;
  std::optional<TableLog> log_;
  std::list<Waiting> waiting_;
  PassLearners learners_;
  uint64_t newest_version_ = 0;  // That a change has named since the server started.
};

}  // namespace gradwire::server
