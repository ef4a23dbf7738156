#include "worker/app/run/divergence.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "common/base/errors.h"
#include "common/base/random.h"

namespace gradwire::app {
namespace {

constexpr double kLossFactor = 4;

}  // namespace

std::vector<uint32_t> DrawForFit(size_t count, size_t most) {
  std::vector<uint32_t> numbers(std::min(count, most));
  std::iota(numbers.begin(), numbers.end(), 0);
  if (count <= most) return numbers;
  SeededRandom random(count);
  for (uint32_t& number : numbers) number = static_cast<uint32_t>(random.Below(count));
  return numbers;
}

absl::Status Diverged(std::string_view evidence) {
  return Refused("training diverged: ", evidence, "; try a lower --learning-rate");
}

// Where sites contradict each other, the best model gives a site's labels about its share as their
// probability.
DivergenceWatch::DivergenceWatch(double untrained_loss, double site_share)
    : untrained_loss_(untrained_loss),
      bound_(kLossFactor * (std::max(1.0, untrained_loss) - std::log(site_share))),
      recent_loss_(untrained_loss) {}

void DivergenceWatch::NoteStep(double loss) {
  constexpr double kSteps = 20;
  recent_loss_ += (loss - recent_loss_) / kSteps;
  peak_loss_ = std::max(peak_loss_, recent_loss_);
}

absl::Status DivergenceWatch::Judge(const Fit& fit) const {
  constexpr double kHardlyLower = 0.9;
  const std::string end =
      absl::StrFormat("the training loss ends at %.3g, and an untrained model's is %.3g", fit.loss,
                      untrained_loss_);
  if (!(fit.loss <= bound_)) return Diverged(end);
  if (peak_loss_ > bound_ && fit.loss > kHardlyLower * untrained_loss_)
    return Diverged(absl::StrFormat("after a rise to %.3g, %s", peak_loss_, end));
  if (fit.ignores_inputs) return Diverged("the model gives nearly all examples the same scores");
  return absl::OkStatus();
}

}  // namespace gradwire::app
