#include "worker/client/exchange/io_thread.h"

#include <utility>

namespace gradwire::client {

IoThread::IoThread(std::shared_ptr<Session> session, RoundClient& client)
    : session_(std::move(session)),
      client_(client),
      exchange_(client.open().exchange()),
      connection_(session_->endpoint(), client, absl::Seconds(session_->options().timeout_seconds),
                  session_->lease(), [this] { return session_->round_trip(); }) {}

IoThread::~IoThread() {
  if (!thread_.joinable()) return;
  Pause();
  {
    const absl::MutexLock lock(mutex_);
    state_ = State::kEnding;
  }
  thread_.join();
}

void IoThread::Begin() {
  if (!thread_.joinable()) thread_ = std::thread(&IoThread::Work, this);
  Pause();
  if (!Poll().ok()) return;
  // While the caller computes, the thread may have to wait for a core.
  connection_.StartWrite();
  const absl::MutexLock lock(mutex_);
  state_ = State::kRunning;
}

void IoThread::Work() {
  const BufferPool::Scope buffers(session_->buffers());
  const auto called = [this]()
                          ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return state_ != State::kIdle; };
  const auto check = [this] {
    const absl::MutexLock lock(mutex_);
    return state_ == State::kRunning ? session_->Check() : absl::CancelledError();
  };
  while (true) {
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&called));
      if (state_ == State::kEnding) return;
    }
    Deadline deadline(absl::InfiniteDuration(), check);
    const absl::Status status = connection_.Run(deadline);
    const absl::MutexLock lock(mutex_);
    if (deadline.ended().ok()) failure_ = status;
    state_ = State::kIdle;
  }
}

absl::Status IoThread::Poll() {
  const absl::MutexLock lock(mutex_);
  return failure_;
}

bool IoThread::done() {
  const absl::MutexLock lock(mutex_);
  return state_ == State::kIdle;
}

void IoThread::Pause() {
  if (!thread_.joinable() || session_->forked()) return;
  const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return state_ == State::kIdle; };
  const absl::MutexLock lock(mutex_);
  if (state_ == State::kRunning) state_ = State::kPausing;
  mutex_.Await(absl::Condition(&idle));
}

void IoThread::Disconnect() {
  Pause();
  connection_.Disconnect();
  const absl::MutexLock lock(mutex_);
  failure_ = absl::OkStatus();
}

absl::Status IoThread::Linger(absl::Duration longest) {
  const absl::Time start = SteadyNow();
  const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return state_ == State::kIdle; };
  Deadline deadline = session_->NewDeadline([] { return "keeping in step with a slower rank"; },
                                            absl::ToDoubleSeconds(longest), exchange_);
  const auto ends = [&] {
    const absl::MutexLock lock(mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(&idle), deadline.Slice());
  };
  while (!ends() && deadline.Continue()) {
  }
  session_->meter().CountWait(SecondsSince(start));
  return deadline.timed_out() ? absl::OkStatus() : deadline.ended();
}

absl::Status IoThread::Run(bool yields) {
  const absl::Time start = SteadyNow();
  Pause();
  absl::Status status = Poll();
  status.Update(session_->Check());
  Deadline deadline = session_->NewDeadline(
      [this] {
        return absl::StrCat("round ", client_.version() + 1, ": ", connection_.Describe());
      },
      std::nullopt, exchange_);
  if (status.ok()) status = connection_.Run(deadline, yields);
  if (deadline.timed_out()) {
    status = absl::DeadlineExceededError(
        absl::StrCat("timed out after ", session_->options().timeout_seconds, " s in round ",
                     client_.version() + 1, " of job ", Quote(session_->join().job()),
                     connection_.ExplainTimeout()));
  }
  if (!status.ok()) Disconnect();
  if (status.ok() && yields && !client_.done()) Begin();
  session_->meter().CountWait(SecondsSince(start));
  return status;
}

}  // namespace gradwire::client
