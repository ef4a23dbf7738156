#include "server/runtime/hosted_part.h"

#include <malloc.h>

#include <chrono>
#include <utility>

namespace gradwire::server {

HostedPart::HostedPart(Runtime& runtime, std::shared_ptr<Job> job, Executor& executor,
                       const MemoryBudget* budget, std::string what)
    : runtime_(runtime),
      job_(std::move(job)),
      strand_(std::make_shared<Strand>(executor)),
      budget_(budget),
      what_(std::move(what)) {}

void HostedPart::Post(Task task) {
  strand_->Post([self = shared_from_this(), task = std::move(task)]() mutable {
    const std::lock_guard lock(self->working_);
    self->worker_ = std::this_thread::get_id();
    task();
    self->wants_tick_ = self->WantsTicks();
    self->worker_ = std::thread::id();
  });
}

void HostedPart::Tick(bool idle) {
  const bool evicts = idle && loaded_;
  if (!(wants_tick_ || evicts) || tick_posted_.exchange(true)) return;
  Post([this, evicts] {
    OnTick();
    // A client without a rank may be using it.
    if (evicts && SteadyNow() - last_used() >= runtime_.idle_after) Evict(/*attended=*/true);
    tick_posted_ = false;
  });
}

void HostedPart::Close(const absl::Status& status) {
  Post([this, status] { OnClose(status); });
}

void HostedPart::SetDescription(v1::JobInfo description) {
  const absl::MutexLock lock(description_mutex_);
  description_ = std::move(description);
}

void HostedPart::Describe(v1::JobInfo& info) const {
  const absl::ReaderMutexLock lock(description_mutex_);
  info.MergeFrom(description_);
}

bool HostedPart::HoldsMemoryOf(const MemoryBudget& budget) const {
  return loaded_ && budget_->IsWithin(budget);
}

absl::StatusOr<bool> HostedPart::Load(const std::function<absl::Status()>& create) {
  ABSL_RETURN_IF_ERROR(job_->closed());
  NoteUse();
  if (loaded_) return true;
  absl::StatusOr<bool> exists = Read();
  if (exists.ok() && !*exists && create) {
    const absl::Status created = create();
    exists = created.ok() ? absl::StatusOr<bool>(true) : created;
  }
  loaded_ = exists.value_or(false);
  if (!loaded_) Drop(exists.status());
  if (what_.empty()) return exists;
  return InContext(absl::StrCat("job ", Quote(job_->name()), ", ", what_), std::move(exists));
}

void HostedPart::Unload(const absl::Status& status) {
  Drop(status);
  if (!loaded_.exchange(false)) return;
  runtime_.buffers.Clear();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// One that does not fit in memory is only reported, since the other jobs can go on.
absl::Status HostedPart::CheckAtStart(const std::function<void()>& inspect) {
  const absl::StatusOr<bool> exists = Load();
  if (loaded_ && inspect) inspect();
  Unload();
  if (!absl::IsResourceExhausted(exists.status())) return exists.status();
  LOG(WARNING) << "error: " << exists.status().message();
  return absl::OkStatus();
}

bool HostedPart::TryEvict(bool attended) {
  if (worker_ == std::this_thread::get_id()) return false;
  // Long enough for a tick. Two parts that each want the other's memory must not wait for ever.
  const std::unique_lock lock(working_, std::chrono::milliseconds(100));
  return lock && Evict(attended);
}

bool HostedPart::Evict(bool attended) {
  if (!loaded_ || InUse(attended) || SteadyNow() < next_eviction_) return false;
  const absl::Status moved = runtime_.store->durable() ? absl::OkStatus() : Spill();
  if (moved.ok()) {
    Unload(absl::UnavailableError("the job was idle, and has been moved to disk"));
    return true;
  }
  runtime_.Report(InContext("cannot move an idle job to a temporary file", moved));
  next_eviction_ = SteadyNow() + absl::Minutes(1);
  return false;
}

absl::Status ForEachStoredJob(
    Runtime& runtime, LogKind kind,
    absl::FunctionRef<absl::Status(const std::shared_ptr<Job>&, const std::vector<std::string>&)>
        visit) {
  for (const std::shared_ptr<Job>& job : runtime.jobs.All()) {
    ABSL_ASSIGN_OR_RETURN(const auto names, runtime.store->LogNames(job->generation(), kind));
    ABSL_RETURN_IF_ERROR(visit(job, names));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::server
