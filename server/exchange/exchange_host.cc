#include "server/exchange/exchange_host.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "proto/convert.h"
#include "proto/policy.h"
#include "server/shards/leader_links.h"

namespace gradwire::server {
namespace {

absl::Status NoSuchExchange(const Job& job, const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("job ", Quote(job.name()), " has no exchange ", Quote(name)));
}

}  // namespace

LedgerContext LedgerContextFor(Runtime& runtime, Job& job, Log& log, Log& history) {
  return {log,
          runtime.memory,
          job.metrics(),
          runtime.limits.max_ring_bytes,
          static_cast<int>(runtime.executor.threads()),
          log.durable() ? &history : nullptr,
          runtime.limits};
}

absl::StatusOr<std::shared_ptr<ExchangeHost>> ExchangeHost::Find(Runtime& runtime,
                                                                 const std::shared_ptr<Job>& job,
                                                                 const std::string& name,
                                                                 IfMissing if_missing) {
  ABSL_RETURN_IF_ERROR(ValidateName("exchange", name));
  const auto make = [&](size_t exchanges) -> absl::StatusOr<std::shared_ptr<ExchangeHost>> {
    if (if_missing == IfMissing::kRefuse) return NoSuchExchange(*job, name);
    if (exchanges >= runtime.limits.max_exchanges) {
      return OverLimit("job ", Quote(job->name()), " is at the server's --max-exchanges of ",
                       runtime.limits.max_exchanges);
    }
    return std::make_shared<ExchangeHost>(runtime, job, name);
  };
  return job->FindOrAdd<ExchangeHost>("exchange", name, make);
}

absl::Status ExchangeHost::Recover(Runtime& runtime) {
  for (const std::shared_ptr<Job>& job : runtime.jobs.All()) {
    ABSL_ASSIGN_OR_RETURN(const auto names,
                          runtime.store->LogNames(job->generation(), LogKind::kExchange));
    for (const std::string& name : names) {
      if (name.starts_with('#')) continue;  // Another service's entry.
      ABSL_ASSIGN_OR_RETURN(const auto host, Find(runtime, job, name, IfMissing::kAdd));
      ABSL_RETURN_IF_ERROR(host->AfterRecovery(host->Load(std::nullopt)));
      host->Unload(absl::OkStatus());
    }
  }
  return absl::OkStatus();
}

ExchangeHost::ExchangeHost(Runtime& runtime, std::shared_ptr<Job> job, std::string name)
    : HostedPart(runtime, std::move(job), runtime.executor), name_(std::move(name)) {}

// Brings the exchange into memory, and creates it from `spec` if its log is empty.
absl::Status ExchangeHost::Load(const std::optional<ExchangeSpec>& spec) {
  ABSL_ASSIGN_OR_RETURN(auto log,
                        runtime().store->OpenLog(job().generation(), LogKind::kExchange, name_));
  // No exchange can have such a name.
  ABSL_ASSIGN_OR_RETURN(
      auto history,
      runtime().store->OpenLog(job().generation(), LogKind::kExchange, "#history/" + name_));
  LedgerContext context = LedgerContextFor(runtime(), job(), *log, *history);
  context.connect = [this](const stored::v1::Placement& placement) {
    return LinkToShards(runtime(), job(), {placement.servers().begin(), placement.servers().end()},
                        name_, placement.number());
  };
  const std::string where = absl::StrCat("job ", Quote(job().name()), ", exchange ", Quote(name_));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Ledger> ledger, InContext(where, Ledger::Load(context)));
  if (!ledger) {
    if (!spec) return NoSuchExchange(job(), name_);
    stored::v1::Placement placement;
    // Without a layout, there is nothing to cut by.
    if (!spec->layout.empty()) *placement.mutable_servers() = job().record().shards();
    ABSL_ASSIGN_OR_RETURN(ledger, InContext(where, Ledger::Create(context, *spec, placement)));
  }
  info_.set_name(name_);
  *info_.mutable_spec() = ToProto({ledger->spec().kind, {}, ledger->spec().recipe});
  info_.set_tensors(ledger->spec().layout.size());
  info_.set_elements(ElementCount(ledger->spec().layout));
  log_ = std::move(log);
  history_ = std::move(history);
  coordinator_ = std::make_unique<Coordinator>(
      CoordinatorContext{job().policy(), job().membership(), runtime().limits, runtime().memory,
                         job().metrics(), name_, job().generation()},
      std::move(ledger));
  NoteLoaded(runtime().memory);
  UpdateDescription();
  return absl::OkStatus();
}

absl::Status ExchangeHost::Admit(const std::optional<ExchangeSpec>& spec) {
  ABSL_RETURN_IF_ERROR(job().closed());
  if (!coordinator_) ABSL_RETURN_IF_ERROR(Load(spec));
  absl::Status same = spec ? CheckSameSpec(coordinator_->ledger().spec(), *spec) : absl::OkStatus();
  if (same.ok()) return same;
  return Refused("this worker does not match exchange ", Quote(name_), " of job ",
                 Quote(job().name()), ": ", same.message());
}

void ExchangeHost::Open(std::shared_ptr<Peer> peer, v1::Open open, std::optional<ExchangeSpec> spec,
                        Task done) {
  Post([this, peer = std::move(peer), open = std::move(open), spec = std::move(spec),
        done = std::move(done)]() mutable {
    if (const absl::Status admitted = Admit(spec); admitted.ok()) {
      coordinator_->Attach(peer, open, SteadyNow());
    } else {
      peer->Fail(absl::IsInternal(admitted) ? job().Explain(admitted) : admitted);
    }
    done();
  });
}

void ExchangeHost::Handle(const Peer* peer, v1::RunRequest chunk, Task done) {
  Post([this, peer, chunk = std::move(chunk), done = std::move(done)]() mutable {
    if (coordinator_) CheckStored(coordinator_->Handle(peer, std::move(chunk), SteadyNow()));
    done();
  });
}

void ExchangeHost::Detach(std::shared_ptr<Peer> peer) {
  Post([this, peer = std::move(peer)] {
    if (coordinator_) coordinator_->Detach(peer.get(), SteadyNow());
    NoteUse();
  });
}

void ExchangeHost::Supply(v1::SupplyRequest request,
                          absl::AnyInvocable<void(absl::StatusOr<v1::SupplyResponse>)> answer) {
  Post([this, request = std::move(request), answer = std::move(answer)]() mutable {
    if (const absl::Status admitted = Admit(std::nullopt); !admitted.ok()) return answer(admitted);
    const absl::StatusOr<v1::SupplyResponse> response = coordinator_->Supply(request, SteadyNow());
    CheckStored(absl::IsInternal(response.status()) ? response.status()
                                                    : coordinator_->Poll(SteadyNow()));
    answer(response);
  });
}

// The workers come back by themselves, and learn of the rollback from their Opened.
void ExchangeHost::RollBack(uint64_t round, Done done) {
  Post([this, round, done = std::move(done)]() mutable {
    if (const absl::Status admitted = Admit(std::nullopt); !admitted.ok()) return done(admitted);
    const absl::Status status = coordinator_->ledger().RollBack(round);
    if (status.ok()) job().metrics().CountRollback();
    if (status.ok() || absl::IsInternal(status))
      Unload(absl::UnavailableError("the exchange is being rolled back"));
    done(status);
  });
}

void ExchangeHost::Readmit(uint32_t rank, Done done) {
  Post([this, rank, done = std::move(done)]() mutable {
    if (const absl::Status admitted = Admit(std::nullopt); !admitted.ok()) return done(admitted);
    const absl::Status status = coordinator_->Readmit(rank);
    CheckStored(status);
    done(status);
  });
}

void ExchangeHost::ForgetGuardRecord(uint32_t rank) {
  Post([this, rank] {
    if (info_.spec().guard() != 0 && Admit(std::nullopt).ok())
      CheckStored(coordinator_->ledger().ForgetGuardRecord(rank));
  });
}

void ExchangeHost::Move(std::vector<std::string> servers, Done done) {
  Post([this, servers = std::move(servers), done = std::move(done)]() mutable {
    if (const absl::Status admitted = Admit(std::nullopt); !admitted.ok())
      return done(absl::IsNotFound(admitted) ? absl::OkStatus() : admitted);
    Ledger& ledger = coordinator_->ledger();
    if (ledger.spec().layout.empty() || std::ranges::equal(ledger.placement().servers(), servers))
      return done(absl::OkStatus());
    const absl::Status status = ledger.Move(servers);
    if (status.ok() || absl::IsInternal(status))
      Unload(absl::UnavailableError("the exchange is being moved"));
    done(status);
  });
}

void ExchangeHost::OnTick() {
  if (coordinator_) CheckStored(coordinator_->Poll(SteadyNow()));
  if (coordinator_) UpdateDescription();
}

// The streams of workers that have left their job may linger for as long as their processes.
bool ExchangeHost::InUse(bool attended) const {
  return attended ? coordinator_->has_peers() : coordinator_->has_observers();
}

absl::Status ExchangeHost::MoveToDisk() {
  if (!log_->durable()) ABSL_RETURN_IF_ERROR(coordinator_->ledger().Checkpoint());
  Unload(absl::UnavailableError("the job was idle, and has been moved to disk"));
  return absl::OkStatus();
}

// After a failed write the memory is ahead of the log. Nobody has seen the difference, and the next
// Open starts again from the log.
void ExchangeHost::CheckStored(const absl::Status& status) {
  if (!status.ok()) Unload(job().Explain(InContext("the server cannot store the round", status)));
}

void ExchangeHost::Unload(const absl::Status& status) {
  if (!coordinator_) return;
  coordinator_->FailAll(status);
  if (!absl::IsInternal(status)) coordinator_->Describe(SteadyNow(), info_);
  coordinator_.reset();
  log_.reset();
  history_.reset();
  NoteUnloaded();
  UpdateDescription();
}

void ExchangeHost::UpdateDescription() {
  info_.set_in_memory(coordinator_ != nullptr);
  info_.clear_waiting();
  info_.clear_awaited();
  info_.clear_awaited_ranks();
  if (coordinator_) coordinator_->Describe(SteadyNow(), info_);
  v1::JobInfo description;
  *description.add_exchanges() = info_;
  SetDescription(std::move(description));
}

}  // namespace gradwire::server
