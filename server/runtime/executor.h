// A fixed set of threads for everything that is slow or blocks, so that gRPC's callbacks never do.
#pragma once

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace gradwire::server {

using Task = absl::AnyInvocable<void()>;

class Executor {
 public:
  explicit Executor(size_t threads);
  ~Executor() { Stop(); }

  void Post(Task task);
  // Runs what is queued, and what that queues, and ends the threads.
  void Stop();
  size_t threads() const { return size_; }

 private:
  void Work();

  const size_t size_;
  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

// Runs its tasks one at a time and in order, so that what they share needs no lock. It goes to the
// back of the executor's queue after each, so a busy strand cannot starve another.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(Executor& executor) : executor_(executor) {}

  void Post(Task task);

 private:
  void Schedule();
  void RunOne();

  Executor& executor_;
  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool scheduled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire::server
