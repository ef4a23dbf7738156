// The threads for everything that is slow or blocks, so that gRPC's callbacks never do.
#pragma once

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "common/base/buffer_pool.h"

namespace gradwire::server {

using Task = absl::AnyInvocable<void()>;

class Executor {
 public:
  // Tasks use `buffers`, which outlives the executor.
  Executor(size_t threads, const BufferPool& buffers);
  ~Executor() { Stop(); }

  void Post(Task task);
  // If long tasks have held every thread for a while, starts one more, which ends when no task is
  // left. A few jobs that write large checkpoints then hold up no other. Not for use during Stop.
  void AddThreadIfStuck();
  // Runs what is queued, and what that queues, and ends the threads.
  void Stop();
  size_t threads() const { return size_; }

 private:
  enum class Tenure : uint8_t { kUntilStop, kUntilIdle };

  void Work(Tenure tenure);

  const size_t size_;
  const BufferPool& buffers_;
  absl::Mutex mutex_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  size_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t extra_running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time last_start_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;
  std::vector<std::jthread> extra_threads_;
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
