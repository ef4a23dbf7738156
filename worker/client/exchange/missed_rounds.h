// Notices a worker whose pushes keep coming too late, so that it does not train for nothing
// unawares.
#pragma once

#include <cstdint>
#include <utility>

#include "absl/time/time.h"

namespace gradwire::client {

class MissedRounds {
 public:
  enum class Verdict : uint8_t {
    kNone,
    kWarn,         // Several in a row were late.
    kLinkTooSlow,  // For longer than the timeout, the link alone took longer than a round lasts.
  };

  explicit MissedRounds(absl::Duration timeout) : timeout_(timeout) {}

  int in_a_row() const { return in_a_row_; }

  void Forget() { *this = MissedRounds(timeout_); }

  // Call when a push has been answered and the worker has caught up with `version`, after it
  // `waited`.
  Verdict Note(bool missed, uint64_t version, absl::Duration waited, absl::Time now) {
    constexpr int kSeveral = 3;
    const uint64_t rounds = version - std::exchange(last_version_, version);
    const absl::Duration elapsed = now - std::exchange(last_time_, now);
    in_a_row_ = missed ? in_a_row_ + 1 : 0;
    if (in_a_row_ <= 1 || waited * rounds <= elapsed) {
      slow_link_since_ = now;
      slow_link_misses_ = 0;
    }
    if (missed && ++slow_link_misses_ >= kSeveral && now - slow_link_since_ > timeout_) {
      slow_link_since_ = now;
      return Verdict::kLinkTooSlow;
    }
    if (in_a_row_ < kSeveral || now < next_warning_) return Verdict::kNone;
    next_warning_ = now + absl::Minutes(1);
    return Verdict::kWarn;
  }

 private:
  absl::Duration timeout_;
  int in_a_row_ = 0;
  uint64_t last_version_ = 0;
  absl::Time last_time_;
  int slow_link_misses_ = 0;
  absl::Time slow_link_since_;
  absl::Time next_warning_ = absl::InfinitePast();
};

}  // namespace gradwire::client
