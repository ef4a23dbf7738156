// Tells a run that has diverged from one that has merely learnt little.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace gradwire::app {

// How the final model does on examples that it was trained on. The test set would not do, as an
// honest model that has learnt its examples by heart can have any loss there.
struct Fit {
  double loss = 0;
  // Whether it gives nearly all of them one answer, as when its units have died.
  bool ignores_inputs = false;
};

// Up to `most` of the numbers below `count`, at random, and the same in every call.
std::vector<uint32_t> DrawForFit(size_t count, size_t most);

absl::Status Diverged(std::string_view evidence);

class DivergenceWatch {
 public:
  // `untrained_loss` is that of a model that knows nothing. `site_share` is this site's share of
  // the run's examples: even the best model may serve a small site badly.
  explicit DivergenceWatch(double untrained_loss, double site_share = 1);

  void NoteStep(double loss);
  absl::Status Judge(const Fit& fit) const;

 private:
  double untrained_loss_;
  double bound_;
  double recent_loss_;
  double peak_loss_ = 0;
};

}  // namespace gradwire::app
