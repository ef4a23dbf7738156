#include "server/replay/table_host.h"

#include <utility>

#include "common/base/clock.h"
#include "proto/policy.h"

namespace gradwire::server {

TableHost::Series::Series(MetricSet& set, const std::string& table)
    : items(set.Gauge("gradwire_replay_items", "Items in a table.", {{"table", table}})),
      bytes(set.Gauge("gradwire_replay_bytes", "Their encoded size.", {{"table", table}})),
      limit_items(set.Gauge("gradwire_replay_limit_items", "A table's limit, or 0 for none.",
                            {{"table", table}})),
      limit_bytes(set.Gauge("gradwire_replay_limit_bytes",
                            "A table's limit in bytes, or else the server's.", {{"table", table}})),
      waiting(set.Gauge("gradwire_replay_waiting_samples", "Samples that wait for items now.",
                        {{"table", table}})),
      appended(set.Counter("gradwire_replay_appended_items_total", "Items appended.",
                           {{"table", table}})),
      sampled(set.Counter("gradwire_replay_sampled_items_total",
                          "Items given out in samples, in passes and by index.",
                          {{"table", table}})),
      evicted(set.Counter("gradwire_replay_evicted_items_total", "Items that a limit pushed out.",
                          {{"table", table}})),
      waits(set.Counter("gradwire_replay_waits_total", "Samples that found too few items.",
                        {{"table", table}})),
      wait_seconds(set.Counter("gradwire_replay_wait_seconds_total", "How long those waited.",
                               {{"table", table}})) {}

absl::StatusOr<std::shared_ptr<TableHost>> TableHost::Find(Runtime& runtime,
                                                           const std::shared_ptr<Job>& job,
                                                           const std::string& name) {
  ABSL_RETURN_IF_ERROR(ValidateName("table", name));
  const auto make = [&](size_t tables) -> absl::StatusOr<std::shared_ptr<TableHost>> {
    if (tables >= runtime.limits.max_tables) {
      return OverLimit("job ", Quote(job->name()), " is at the server's --max-tables of ",
                       runtime.limits.max_tables);
    }
    return std::make_shared<TableHost>(runtime, job, name);
  };
  return job->FindOrAdd<TableHost>("table", name, make);
}

absl::Status TableHost::Recover(Runtime& runtime) {
  for (const auto& job : runtime.jobs.All()) {
    ABSL_ASSIGN_OR_RETURN(const auto names,
                          runtime.store->LogNames(job->generation(), LogKind::kTable));
    for (const std::string& name : names) {
      ABSL_ASSIGN_OR_RETURN(const auto host, Find(runtime, job, name));
      ABSL_RETURN_IF_ERROR(host->AfterRecovery(host->Load()));
      host->Unload();
    }
  }
  return absl::OkStatus();
}

TableHost::TableHost(Runtime& runtime, const std::shared_ptr<Job>& job, std::string name)
    : HostedPart(runtime, job, runtime.replay_executor),
      name_(std::move(name)),
      series_(job->metrics(), name_) {}

absl::Status TableHost::Load() {
  ABSL_ASSIGN_OR_RETURN(auto log,
                        runtime().store->OpenLog(job().generation(), LogKind::kTable, name_));
  const absl::Status loaded =
      log_.emplace(std::move(log)).Load(table_.emplace(runtime().limits, runtime().replay_memory));
  if (!loaded.ok()) {
    Unload();
    return InContext(absl::StrCat("job ", Quote(job().name()), ", table ", Quote(name_)), loaded);
  }
  NoteLoaded(runtime().replay_memory);
  Publish();
  return absl::OkStatus();
}

void TableHost::Unload() {
  table_.reset();
  log_.reset();
  NoteUnloaded();
}

absl::Status TableHost::MoveToDisk() {
  if (!log_->durable()) ABSL_RETURN_IF_ERROR(log_->Rewrite(*table_));
  Unload();
  return absl::OkStatus();
}

absl::StatusOr<v1::Changed> TableHost::ApplyChange(const v1::Change& change,
                                                   std::string_view payload) {
  if (const v1::Changed* earlier = table_->Repeated(change)) return *earlier;
  ABSL_ASSIGN_OR_RETURN(Table::Prepared prepared, table_->Prepare(change, payload));
  if (log_->durable()) {
    ABSL_RETURN_IF_ERROR(InContext("the server cannot store the change",
                                   log_->Append(*table_, prepared.entry, payload)));
  }
  v1::Changed outcome = prepared.entry.outcome();
  series_.appended.Increment(static_cast<double>(prepared.items.size()));
  series_.evicted.Increment(static_cast<double>(table_->Apply(std::move(prepared))));
  Publish();
  // The change is safe whether or not the log can be shortened now.
  if (log_->durable())
    runtime().Report(InContext("cannot compact a table", log_->CompactIfDue(*table_)));
  return outcome;
}

absl::StatusOr<TableAnswer> TableHost::Serve(const Whole<v1::UseRequest>& request) {
  ABSL_RETURN_IF_ERROR(job().closed());
  if (!table_) ABSL_RETURN_IF_ERROR(Load());
  NoteUse();
  const v1::UseRequest& head = request.head;
  TableAnswer answer;
  if (head.has_open() || head.has_describe()) {
    *answer.head.mutable_table() = Info();
  } else if (head.has_change()) {
    ABSL_ASSIGN_OR_RETURN(*answer.head.mutable_changed(),
                          ApplyChange(head.change(), request.bytes()));
  } else {
    ABSL_ASSIGN_OR_RETURN(Selection selection, head.has_sample() ? table_->Sample(head.sample())
                                               : head.has_read() ? table_->Read(head.read())
                                                                 : table_->At(head.index()));
    series_.sampled.Increment(static_cast<double>(selection.items.size()));
    *answer.head.mutable_items() = std::move(selection.head);
    answer.items = std::move(selection.items);
    answer.patches_first = head.patches_first();
  }
  return answer;
}

void TableHost::Handle(TableCall call) {
  Post([this, call = std::move(call)]() mutable {
    absl::StatusOr<TableAnswer> answer = Serve(call.request);
    if (call.request.head.has_sample() && absl::IsUnavailable(answer.status())) {
      series_.waits.Increment();
      waiting_.push_back({std::move(call), SteadyNow()});
    } else {
      call.answer(std::move(answer));
      if (!call.request.head.has_change()) return;
    }
    ServeWaiting();
  });
}

void TableHost::ServeWaiting() {
  std::erase_if(waiting_, [this](const Waiting& waiting) {
    absl::StatusOr<TableAnswer> answer = Serve(waiting.call.request);
    const double waited = SecondsSince(waiting.since);
    if (absl::IsUnavailable(answer.status()) && job().closed().ok()) {
      if (waited < waiting.call.request.head.sample().wait_seconds()) return false;
      answer = absl::DeadlineExceededError(answer.status().message());
    }
    series_.wait_seconds.Increment(waited);
    waiting.call.answer(std::move(answer));
    return true;
  });
  series_.waiting.Set(static_cast<double>(waiting_.size()));
}

void TableHost::Withdraw(const void* stream) {
  Post([this, stream] {
    std::erase_if(waiting_, [&](const Waiting& w) { return w.call.stream == stream; });
    ServeWaiting();
  });
}

// Idle streams may keep this object for long.
void TableHost::OnClose(const absl::Status& /*status*/) {
  ServeWaiting();
  Unload();
}

void TableHost::Publish() {
  const v1::TableLimits& limits = table_->limits();
  series_.items.Set(static_cast<double>(table_->size()));
  series_.bytes.Set(static_cast<double>(table_->bytes()));
  series_.limit_items.Set(static_cast<double>(limits.items()));
  series_.limit_bytes.Set(static_cast<double>(
      limits.bytes() != 0 ? limits.bytes() : runtime().limits.max_replay_bytes));
}

// From the series, which any thread may read.
v1::TableInfo TableHost::Info() const {
  const auto whole = [](const auto& series) { return static_cast<uint64_t>(series.Value()); };
  v1::TableInfo info;
  info.set_name(name_);
  info.set_items(whole(series_.items));
  info.set_bytes(whole(series_.bytes));
  info.set_limit_items(whole(series_.limit_items));
  info.set_limit_bytes(whole(series_.limit_bytes));
  info.set_appended(whole(series_.appended));
  info.set_sampled(whole(series_.sampled));
  info.set_evicted(whole(series_.evicted));
  info.set_waits(whole(series_.waits));
  return info;
}

void TableHost::Describe(v1::JobInfo& info) const { *info.add_tables() = Info(); }

}  // namespace gradwire::server
