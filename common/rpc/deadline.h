// How long a wait may last, and what may end it early.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/base/clock.h"

namespace gradwire {

// When to try again: later after each failure, up to a second.
class Backoff {
 public:
  absl::Time until() const { return until_; }
  void NoteFailure() {
    until_ = SteadyNow() + pause_;
    pause_ = std::min(pause_ * 1.3, absl::Seconds(1));
  }

 private:
  absl::Time until_ = absl::InfinitePast();
  absl::Duration pause_ = absl::Milliseconds(20);
};

class Deadline {
 public:
  // `check` is asked between slices of a wait, and ends the wait by returning an error.
  explicit Deadline(absl::Duration timeout, std::function<absl::Status()> check = nullptr)
      : timeout_(timeout), check_(std::move(check)) {
    Renew();
  }

  // Starts the timeout again, after progress.
  void Renew() {
    deadline_ = SteadyNow() + timeout_;
    ended_ = absl::OkStatus();
  }

  // The timeout also starts again at the time that `excused` gives.
  void ExcuseUntil(std::function<absl::Time()> excused) { excused_ = std::move(excused); }

  absl::Duration timeout() const { return timeout_; }
  absl::Duration remaining() const { return deadline_ - SteadyNow(); }

  // Notes one more chunk of a transfer. A retry renews the timeout only once it gets further than
  // the tries before it, so a transfer that always breaks does time out.
  void NoteProgress() {
    if (++chunks_ <= most_chunks_) return;
    most_chunks_ = chunks_;
    Renew();
  }

  // How long to block before calling Continue.
  absl::Duration Slice() const {
    return std::clamp(remaining(), absl::ZeroDuration(), absl::Milliseconds(100));
  }

  bool Continue() {
    if (ended_.ok() && check_) ended_ = check_();
    if (excused_) deadline_ = std::max(deadline_, excused_() + timeout_);
    if (ended_.ok() && SteadyNow() >= deadline_) ended_ = absl::DeadlineExceededError("timed out");
    return ended_.ok();
  }

  // Waits before another try. Returns Continue().
  bool BackOff() {
    chunks_ = 0;
    backoff_.NoteFailure();
    const absl::Time until = backoff_.until();
    while (Continue() && SteadyNow() < until)
      absl::SleepFor(std::min(Slice(), until - SteadyNow()));
    return ended_.ok();
  }

  // OK until Continue has returned false.
  const absl::Status& ended() const { return ended_; }
  bool timed_out() const { return absl::IsDeadlineExceeded(ended_); }

 private:
  absl::Duration timeout_;
  std::function<absl::Status()> check_;
  absl::Time deadline_;
  std::function<absl::Time()> excused_;
  Backoff backoff_;
  size_t chunks_ = 0;
  size_t most_chunks_ = 0;
  absl::Status ended_;
};

}  // namespace gradwire
