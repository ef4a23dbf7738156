#include "server/runtime/hosted_part.h"

#include <malloc.h>

#include <chrono>
#include <utility>

namespace gradwire::server {

HostedPart::HostedPart(Runtime& runtime, std::shared_ptr<Job> job, Executor& executor)
    : runtime_(runtime), job_(std::move(job)), strand_(std::make_shared<Strand>(executor)) {}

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
  const bool evicts = idle && budget_ != nullptr;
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
  const MemoryBudget* own = budget_;
  return own != nullptr && own->IsWithin(budget);
}

void HostedPart::NoteLoaded(const MemoryBudget& budget) {
  NoteUse();
  budget_ = &budget;
}

void HostedPart::NoteUnloaded() {
  budget_ = nullptr;
  runtime_.buffers.Clear();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

absl::Status HostedPart::AfterRecovery(const absl::Status& loaded) const {
  if (!absl::IsResourceExhausted(loaded)) return loaded;
  LOG(WARNING) << "error: " << loaded.message();
  return absl::OkStatus();
}

bool HostedPart::TryEvict(bool attended) {
  if (worker_ == std::this_thread::get_id()) return false;
  // Long enough for a tick. Two parts that each want the other's memory must not wait for ever.
  const std::unique_lock lock(working_, std::chrono::milliseconds(100));
  return lock && Evict(attended);
}

bool HostedPart::Evict(bool attended) {
  if (budget_ == nullptr || InUse(attended) || SteadyNow() < next_eviction_) return false;
  const absl::Status moved = MoveToDisk();
  if (moved.ok()) return true;
  runtime_.Report(InContext("cannot move an idle job to a temporary file", moved));
  next_eviction_ = SteadyNow() + absl::Minutes(1);
  return false;
}

}  // namespace gradwire::server
