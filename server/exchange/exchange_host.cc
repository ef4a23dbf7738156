#include "server/exchange/exchange_host.h"

#include <malloc.h>

#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "common/base/reuse.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire::server {
namespace {

absl::Status NoSuchExchange(const Job& job, const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("job ", Quote(job.name()), " has no exchange ", Quote(name)));
}

}  // namespace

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
    ABSL_ASSIGN_OR_RETURN(const auto names, runtime.store->ReadExchangeNames(job->generation()));
    for (const std::string& name : names) {
      if (name.starts_with('#')) continue;  // Another service's entry.
      ABSL_ASSIGN_OR_RETURN(const auto host, Find(runtime, job, name, IfMissing::kAdd));
      ABSL_RETURN_IF_ERROR(host->Load(std::nullopt));
      host->Unload();
    }
  }
  return absl::OkStatus();
}

ExchangeHost::ExchangeHost(Runtime& runtime, std::shared_ptr<Job> job, std::string name)
    : runtime_(runtime),
      job_(std::move(job)),
      name_(std::move(name)),
      strand_(std::make_shared<Strand>(runtime.executor)) {}

// Brings the exchange into memory, and creates it from `spec` if the store does not have it.
absl::Status ExchangeHost::Load(const std::optional<ExchangeSpec>& spec) {
  const LedgerContext context = {{job_->generation(), name_},
                                 *runtime_.store,
                                 runtime_.memory,
                                 job_->metrics(),
                                 runtime_.limits.max_ring_bytes,
                                 static_cast<int>(runtime_.executor.threads())};
  const std::string where = absl::StrCat("job ", Quote(job_->name()), ", exchange ", Quote(name_));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Ledger> ledger, InContext(where, Ledger::Load(context)));
  if (!ledger) {
    if (!spec) return NoSuchExchange(*job_, name_);
    ABSL_ASSIGN_OR_RETURN(ledger, InContext(where, Ledger::Create(context, *spec)));
  }
  {
    const absl::MutexLock lock(mutex_);
    info_.set_name(name_);
    *info_.mutable_spec() = ToProto({ledger->spec().kind, {}, ledger->spec().recipe});
    info_.set_tensors(ledger->spec().layout.size());
    info_.set_elements(ElementCount(ledger->spec().layout));
  }
  coordinator_ = std::make_unique<Coordinator>(
      CoordinatorContext{job_->policy(), job_->membership(), runtime_.limits, runtime_.memory,
                         job_->metrics()},
      std::move(ledger));
  Publish();
  wants_tick_ = true;
  return absl::OkStatus();
}

absl::Status ExchangeHost::Admit(const std::optional<ExchangeSpec>& spec) {
  ABSL_RETURN_IF_ERROR(job_->closed());
  if (!coordinator_) ABSL_RETURN_IF_ERROR(Load(spec));
  absl::Status same = spec ? CheckSameSpec(coordinator_->ledger().spec(), *spec) : absl::OkStatus();
  if (same.ok()) return same;
  return Refused("this worker does not match exchange ", Quote(name_), " of job ",
                 Quote(job_->name()), ": ", same.message());
}

void ExchangeHost::Open(std::shared_ptr<Peer> peer, v1::Open open, std::optional<ExchangeSpec> spec,
                        Task done) {
  strand_->Post([self = shared_from_this(), peer = std::move(peer), open = std::move(open),
                 spec = std::move(spec), done = std::move(done)]() mutable {
    if (const absl::Status admitted = self->Admit(spec); admitted.ok()) {
      self->coordinator_->Attach(peer, open);
    } else {
      peer->Fail(admitted);
    }
    done();
  });
}

void ExchangeHost::Handle(const Peer* peer, Request request, Task done) {
  strand_->Post([self = shared_from_this(), peer, request = std::move(request),
                 done = std::move(done)]() mutable {
    if (self->coordinator_) {
      self->CheckStored(self->coordinator_->Handle(peer, std::move(request), SteadyNow()));
    }
    done();
  });
}

void ExchangeHost::Detach(std::shared_ptr<Peer> peer) {
  strand_->Post([self = shared_from_this(), peer = std::move(peer)] {
    if (self->coordinator_) self->coordinator_->Detach(peer.get());
  });
}

void ExchangeHost::Tick(bool idle) {
  if (!wants_tick_.exchange(false)) return;
  strand_->Post([self = shared_from_this(), idle] {
    self->OnTick(idle);
    if (self->coordinator_) self->wants_tick_ = true;
  });
}

void ExchangeHost::OnTick(bool idle) {
  const absl::Time now = SteadyNow();
  if (coordinator_) CheckStored(coordinator_->Poll(now));
  if (!coordinator_) return;
  Publish();
  if (!idle || coordinator_->has_peers() || now < next_spill_) return;
  const absl::Status stored =
      runtime_.store->persistent() ? absl::OkStatus() : coordinator_->ledger().Checkpoint();
  if (stored.ok()) {
    Unload();
  } else {
    runtime_.Report(InContext("cannot move an idle job to a temporary file", stored));
    next_spill_ = now + absl::Minutes(1);
  }
}

// After a failed write the memory is ahead of the store. Nobody has seen the difference, and the
// next Open starts again from the store.
void ExchangeHost::CheckStored(const absl::Status& status) {
  if (status.ok()) return;
  coordinator_->FailAll(job_->Explain(InContext("the server cannot store the round", status)));
  Unload();
}

void ExchangeHost::Unload() {
  coordinator_.reset();
  DropSpareBuffers();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  const absl::MutexLock lock(mutex_);
  info_.set_in_memory(false);
  info_.clear_waiting();
  info_.clear_awaited();
  info_.clear_awaited_ranks();
}

void ExchangeHost::Publish() {
  const absl::MutexLock lock(mutex_);
  info_.set_in_memory(true);
  coordinator_->Describe(SteadyNow(), info_);
}

void ExchangeHost::Close(const absl::Status& status) {
  strand_->Post([self = shared_from_this(), status] {
    if (self->coordinator_) self->coordinator_->FailAll(status);
    self->Unload();
  });
}

void ExchangeHost::Describe(v1::JobInfo& info) const {
  const absl::ReaderMutexLock lock(mutex_);
  if (info_.has_spec()) *info.add_exchanges() = info_;
}

}  // namespace gradwire::server
