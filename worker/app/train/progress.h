// Shows how far training has come: a bar on a terminal, and plain lines anywhere else.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/time/time.h"

namespace indicators {
class ProgressBar;
}

namespace gradwire::app {

class Progress {
 public:
  // `unit` is what it counts, if that is not rounds.
  explicit Progress(uint64_t rounds, std::string_view unit = "round");
  ~Progress();

  // `bytes` is this worker's round messages so far, both ways.
  void Update(uint64_t round, double loss, uint64_t bytes);

 private:
  uint64_t rounds_;
  std::string unit_;
  std::unique_ptr<indicators::ProgressBar> bar_;  // Null unless stdout is a terminal.
  absl::Time last_shown_;
  uint64_t last_round_shown_ = 0;
  double loss_sum_ = 0;
  double losses_ = 0;
};

// Prints a line, such as what a long wait is for, without disturbing the bar.
void ShowWait(std::string_view text);

}  // namespace gradwire::app
