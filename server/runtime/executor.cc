#include "server/runtime/executor.h"

#include <utility>

namespace gradwire::server {
namespace {

Task TakeFront(std::deque<Task>& tasks) {
  Task task = std::move(tasks.front());
  tasks.pop_front();
  return task;
}

}  // namespace

Executor::Executor(size_t threads) : size_(threads) {
  for (size_t i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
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
  threads_.clear();
}

void Executor::Work() {
  const auto ready = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !tasks_.empty();
  };
  while (true) {
    Task task;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&ready));
      if (tasks_.empty()) return;
      task = TakeFront(tasks_);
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
