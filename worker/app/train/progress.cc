#include "worker/app/train/progress.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>

#include "absl/strings/str_format.h"
#include "common/base/clock.h"
#include "indicators/progress_bar.hpp"

namespace gradwire::app {

namespace option = indicators::option;

std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 999.5 && unit + 1 < kUnits.size(); ++unit) amount /= 1000;
  return absl::StrFormat("%.3g %s", amount, kUnits[unit]);
}

Progress::Progress(uint64_t rounds) : rounds_(rounds), last_shown_(SteadyNow()) {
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
  const std::string text = absl::StrFormat("round %d/%d  loss %.3f  %s", round, rounds_,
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
