#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace gradwire {

// How long a stream may stay silent before it is taken for a black hole and replaced. A deep queue
// looks the same at first, so the limit grows with each silence, and shrinks with quick answers.
class SilenceLimit {
 public:
  explicit SilenceLimit(absl::Duration least) : least_(least) {}

  absl::Duration get() const { return std::max(least_, learned_); }
  // An answer came after this long.
  void NoteAnswer(absl::Duration wait) { learned_ = std::max(3 * wait, 0.9 * learned_); }
  void NoteGivingUp() { learned_ = std::min(2 * get(), std::max(least_, absl::Minutes(2))); }

 private:
  absl::Duration least_;
  absl::Duration learned_;
};

}  // namespace gradwire
