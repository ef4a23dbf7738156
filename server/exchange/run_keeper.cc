#include "server/exchange/run_keeper.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/strip.h"
#include "proto/policy.h"
#include "server/exchange/exchange_host.h"

namespace gradwire::server {
namespace {

// No exchange can have such names.
constexpr std::string_view kRunsPrefix = "#runs/";

std::string ExtrasLogName(const std::string& exchange, uint32_t run) {
  return "#extras/" + RunName(exchange, run);
}

Moment ThisMoment() { return {SteadyNow(), absl::Now()}; }

}  // namespace

absl::Status NoSuchExchange(const Job& job, const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("job ", Quote(job.name()), " has no exchange ", Quote(name)));
}

absl::StatusOr<std::shared_ptr<RunKeeper>> RunKeeper::Find(Runtime& runtime,
                                                           const std::shared_ptr<Job>& job,
                                                           const std::string& name,
                                                           IfMissing if_missing) {
  ABSL_RETURN_IF_ERROR(ValidateName("exchange", name));
  const auto make = [&](size_t exchanges) -> absl::StatusOr<std::shared_ptr<RunKeeper>> {
    if (if_missing == IfMissing::kRefuse) return NoSuchExchange(*job, name);
    if (exchanges >= runtime.limits.max_exchanges) {
      return OverLimit("job ", Quote(job->name()), " is at the server's --max-exchanges of ",
                       runtime.limits.max_exchanges);
    }
    return std::make_shared<RunKeeper>(runtime, job, name);
  };
  return job->FindOrAdd<RunKeeper>("runs", name, make);
}

std::vector<std::shared_ptr<RunKeeper>> RunKeeper::All(const Job& job) {
  std::vector<std::shared_ptr<RunKeeper>> keepers;
  for (const auto& part : job.Parts("runs"))
    keepers.push_back(std::static_pointer_cast<RunKeeper>(part));
  return keepers;
}

absl::Status RunKeeper::Recover(Runtime& runtime, const std::shared_ptr<Job>& job,
                                std::span<const std::string> logs) {
  for (const std::string& log_name : logs) {
    std::string_view name = log_name;
    if (!absl::ConsumePrefix(&name, kRunsPrefix)) continue;
    ABSL_ASSIGN_OR_RETURN(const auto keeper,
                          Find(runtime, job, std::string(name), IfMissing::kAdd));
    ABSL_ASSIGN_OR_RETURN(const auto log, keeper->OpenLog(log_name));
    stored::v1::Runs record;
    ABSL_RETURN_IF_ERROR(log->ReadEntry(0, [&](Log::Parts parts) {
      return parts.size() == 1 && record.ParseFromString(parts[0])
                 ? absl::OkStatus()
                 : Damaged("the record of its runs is unreadable");
    }));
    keeper->runs_.Restore(std::move(record));
  }
  return absl::OkStatus();
}

RunKeeper::RunKeeper(Runtime& runtime, const std::shared_ptr<Job>& job, std::string name)
    : HostedPart(runtime, job, runtime.executor),
      name_(std::move(name)),
      shared_job_(job),
      runs_(name_, job->membership()) {}

absl::StatusOr<std::unique_ptr<Log>> RunKeeper::OpenLog(const std::string& name) {
  return runtime().store->OpenLog(job().generation(), LogKind::kExchange, name);
}

absl::Status RunKeeper::Save() {
  const std::optional<stored::v1::Runs> record = runs_.TakeChanges();
  if (!record || !runtime().store->durable()) return absl::OkStatus();
  const auto log = OpenLog(absl::StrCat(kRunsPrefix, name_));
  const std::string bytes = record->SerializeAsString();
  const absl::Status status =
      log.ok() ? (*log)->Replace(std::array<std::string_view, 1>{bytes}) : log.status();
  if (status.ok()) return absl::OkStatus();
  runs_.NoteUnstored();
  return job().Explain(InContext("the server cannot store the run", status));
}

void RunKeeper::TellHosts() {
  const std::shared_ptr<Job> job = shared_job_.lock();
  const auto host_of = [&](uint32_t run) {
    return ExchangeHost::Of(runtime(), job, std::static_pointer_cast<RunKeeper>(shared_from_this()),
                            run)
        .value_or(nullptr);
  };
  for (const uint32_t run : runs_.DueToShrink(absl::Now(), runtime().idle_after)) {
    if (const auto host = host_of(run)) host->Shrink();
  }
  for (const uint32_t run : runs_.Worthless()) {
    if (const auto host = host_of(run)) host->EraseIfWorthless();
    next_try_ = SteadyNow() + absl::Seconds(1);
  }
}

void RunKeeper::Enter(v1::EnterRequest request, Answer<v1::EnterResponse> answer) {
  Post([this, request = std::move(request), answer = std::move(answer)]() mutable {
    const uint32_t before = runs_.latest();
    runs_.Refresh(ThisMoment());
    const absl::StatusOr<v1::EnterResponse> response = runs_.Enter(request, ThisMoment());
    job().membership().SetRetired(name_, runs_.Retired(SteadyNow()));
    if (runs_.latest() != before) {
      const auto self = std::static_pointer_cast<RunKeeper>(shared_from_this());
      if (const auto host = ExchangeHost::Of(runtime(), shared_job_.lock(), self, before);
          host.ok())
        (*host)->Retire();
    }
    // A worker that only asks can go on while the disk is full, until it has a round to store.
    const absl::Status stored = Save();
    answer(stored.ok() || request.intent() == v1::INTENT_UNSPECIFIED ? response : stored);
  });
}

absl::Status RunKeeper::StoreExtras(uint32_t run, std::string_view extras) {
  if (run != runs_.latest()) return Refused("only the latest run takes extras");
  ABSL_ASSIGN_OR_RETURN(const auto log, OpenLog(ExtrasLogName(name_, run)));
  return log->Replace(std::array{extras});
}

absl::StatusOr<std::string> RunKeeper::ReadExtras(uint32_t run) {
  ABSL_ASSIGN_OR_RETURN(const auto log, OpenLog(ExtrasLogName(name_, run)));
  std::string extras;
  ABSL_RETURN_IF_ERROR(log->ReadEntry(0, [&](Log::Parts parts) {
    extras = parts.empty() ? "" : parts[0];
    return absl::OkStatus();
  }));
  return extras;
}

absl::Status RunKeeper::Forget(uint32_t run) {
  ABSL_ASSIGN_OR_RETURN(const auto log, OpenLog(ExtrasLogName(name_, run)));
  ABSL_RETURN_IF_ERROR(log->Erase());
  runs_.Forget(run);
  return absl::OkStatus();
}

void RunKeeper::Describe(v1::JobInfo& info) const {
  runs_.Refresh(ThisMoment());
  runs_.Describe(SteadyNow(), info);
}

void RunKeeper::OnTick() {
  // The streams that a stopping server ends say nothing about their workers.
  if (runtime().stopping || SteadyNow() < next_try_ || !job().closed().ok()) return;
  // It visits every rank, so a job with very many gets it less often.
  if (const Moment now = ThisMoment(); now.steady >= next_refresh_) {
    runs_.Refresh(now);
    job().membership().SetRetired(name_, runs_.Retired(now.steady));
    next_refresh_ = now.steady + std::min(200 * (SteadyNow() - now.steady), absl::Seconds(1));
  }
  TellHosts();
  if (!Save().ok()) next_try_ = SteadyNow() + absl::Seconds(1);
}

void RunKeeper::OnClose(const absl::Status& status) {
  if (absl::IsUnavailable(status)) Save().IgnoreError();
}

}  // namespace gradwire::server
