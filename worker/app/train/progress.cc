#include "worker/app/train/progress.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/clock.h"
#include "common/base/units.h"
#include "indicators/progress_bar.hpp"

namespace gradwire::app {

namespace option = indicators::option;

void ShowWait(std::string_view text) {
  // On a terminal the line takes the bar's place, and the bar is drawn again below it.
  std::cout << absl::StrCat(isatty(STDOUT_FILENO) != 0 ? "\r\x1b[K" : "", text, "\n") << std::flush;
}

Progress::Progress(uint64_t rounds, std::string_view unit)
    : rounds_(rounds), unit_(unit), last_shown_(SteadyNow()) {
  if (isatty(STDOUT_FILENO) == 0) return;
  bar_ =
      std::make_unique<indicators::ProgressBar>(option::BarWidth(24), option::MaxProgress(rounds));
}

Progress::~Progress() {
  if (bar_ && last_round_shown_ > 0 && !bar_->is_completed()) std::cout << "\n" << std::flush;
}

void Progress::Update(uint64_t round, double loss, uint64_t bytes) {
  loss_sum_ += loss;
  losses_ += 1;
  const absl::Duration quiet_for = SteadyNow() - last_shown_;
  const bool due = bar_ ? quiet_for >= absl::Milliseconds(100)
                        : quiet_for >= absl::Seconds(10) ||
                              round - last_round_shown_ >= std::max<uint64_t>(1, rounds_ / 20);
  if (!due && round < rounds_) return;
  const std::string text = absl::StrFormat("%s %d/%d  loss %.3f  %s", unit_, round, rounds_,
                                           loss_sum_ / losses_, FormatBytes(bytes));
  if (bar_) {
    bar_->set_option(option::PostfixText(text));
    bar_->set_progress(std::min(round, rounds_));
  } else {
    std::cout << text << "\n" << std::flush;
  }
  last_shown_ = SteadyNow();
  last_round_shown_ = round;
  loss_sum_ = losses_ = 0;
}

}  // namespace gradwire::app
