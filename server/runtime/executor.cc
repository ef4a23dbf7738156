#include "server/runtime/executor.h"

#include <system_error>
#include <utility>

#include "common/base/clock.h"

namespace gradwire::server {
namespace {

Task TakeFront(std::deque<Task>& tasks) {
  Task task = std::move(tasks.front());
  tasks.pop_front();
  return task;
}

}  // namespace

Executor::Executor(size_t threads, const BufferPool& buffers) : size_(threads), buffers_(buffers) {
  for (size_t i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(Tenure::kUntilStop); });
}

void Executor::AddThreadIfStuck() {
  constexpr size_t kMostExtraThreads = 8;
  const absl::MutexLock lock(mutex_);
  if (extra_running_ == 0) extra_threads_.clear();
  if (tasks_.empty() || running_ < size_ + extra_running_ || extra_running_ == kMostExtraThreads ||
      SteadyNow() - last_start_ < absl::Milliseconds(50)) {
    return;
  }
  try {
    extra_threads_.emplace_back([this] { Work(Tenure::kUntilIdle); });
    ++extra_running_;
  } catch (const std::system_error&) {
    last_start_ = SteadyNow();  // The process is at a limit, and the tasks wait their turn.
  }
}

void Executor::Post(Task task) {
  const absl::MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
}

void Executor::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  extra_threads_.clear();
  threads_.clear();
}

void Executor::Work(Tenure tenure) {
  const BufferPool::Scope buffers(buffers_);
  const auto ready = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !tasks_.empty() || tenure == Tenure::kUntilIdle;
  };
  for (bool has_run = false;; has_run = true) {
    Task task;
    {
      const absl::MutexLock lock(mutex_);
      running_ -= has_run ? 1 : 0;
      mutex_.Await(absl::Condition(&ready));
      if (tasks_.empty()) {
        extra_running_ -= tenure == Tenure::kUntilIdle ? 1 : 0;
        return;
      }
      task = TakeFront(tasks_);
      ++running_;
      last_start_ = SteadyNow();
    }
    task();
  }
}

void Strand::Post(Task task) {
  const absl::MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  if (!std::exchange(scheduled_, true)) Schedule();
}

void Strand::Schedule() {
  executor_.Post([self = shared_from_this()] { self->RunOne(); });
}

void Strand::RunOne() {
  Task task;
  {
    const absl::MutexLock lock(mutex_);
    task = TakeFront(tasks_);
  }
  task();
  const absl::MutexLock lock(mutex_);
  scheduled_ = !tasks_.empty();
  if (scheduled_) Schedule();
}

}  // namespace gradwire::server
