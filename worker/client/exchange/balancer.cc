#include "worker/client/exchange/balancer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gradwire::client {

Correction Balancer::CorrectionOf(uint64_t steps) const {
  if (!disagrees()) return {};
  const v1::Balance& balance = state_.balance();
  const bool has_rates = balance.least_rate() > 0 && state_.rate() > 0;
  const Imbalance imbalance = {.disagreement = balance.disagreement() / 100.0,
                               .absent_share = balance.absent_share(),
                               .steps = balance.steps(),
                               .outer_rate = balance.outer_rate(),
                               .rate_share = has_rates ? balance.least_rate() / state_.rate() : 1,
                               .rate_change = state_.rate_change()};
  // While each rank scales its gradients in its own way, their drifts lead to another optimum.
  const bool corrects_drift =
      spec_.recipe.rule == Rule::kAutoSgd || (spec_.recipe.automatic() && moments_.has_shared());
  return CorrectionFor(imbalance, steps, corrects_drift);
}

void Balancer::NotePush(v1::Push& head, const Encoded& push, Stride stride) {
  if (spec_.kind != ExchangeKind::kWeights || head.idle()) return;
  disagreement_.AddPush(push.tensors, stride.steps);
  if (const std::optional<double> level = disagreement_.level())
    head.set_disagreement(static_cast<uint32_t>(std::lround(100 * *level)));
  if (!disagrees()) return;
  state_.set_drift_gain(CorrectionOf(stride.steps).drift_gain);
  if (stride.steps == 0) return;
  // A last round may be cut short.
  if (!head.last()) state_.set_rate(static_cast<float>(stride.rate));
  head.set_rate(state_.rate());
  moments_.AddTo(head, stride.steps, push.payload->size());
}

Absorption Balancer::NoteResult(const v1::Result& head, std::span<const CompressedTensor> result) {
  disagreement_.AddResult(result, head.contributors());
  const v1::Balance& now = head.balance();
  const v1::Balance before = state_.balance();
  Absorption absorption = {now.outer_rate() > 0 ? state_.drift_gain() / now.outer_rate() : 0};
  state_.clear_drift_gain();
  if (!head.has_balance()) {
    state_.clear_balance();
    return absorption;
  }
  // A rank that has just gone is still where the model is, so it thins the ground out.
  if (now.absent_share() > 0)
    absorption.ground_decay = std::min(before.absent_share() / now.absent_share(), 1.0F);
  moments_.Heed(now);
  v1::Balance& kept = *state_.mutable_balance() = now;
  kept.clear_moments();
  // A rank whose rate fell before it ended has left a settled model, which larger steps would
  // shake.
  if (before.least_rate() > 0 && CorrectionOf(1).firmly_held)
    kept.set_least_rate(now.least_rate() > 0 ? std::min(now.least_rate(), before.least_rate())
                                             : before.least_rate());
  const bool has_rates = before.least_rate() > 0 && kept.least_rate() > 0;
  state_.set_rate_change(has_rates ? kept.least_rate() / before.least_rate() : 1);
  return absorption;
}

void Balancer::NoteMissedRound() {
  if (disagrees()) state_.mutable_balance()->clear_absent_share();
}

stored::v1::Balancing Balancer::Save() {
  stored::v1::Balancing saved = state_;
  const Disagreement::State& measured = disagreement_.state();
  const auto save = [](const Sketch& sketch, auto* values) {
    values->Clear();
    if (sketch != Sketch(kSketchSize)) values->Assign(sketch.begin(), sketch.end());
  };
  save(measured.own, saved.mutable_own());
  save(measured.common, saved.mutable_common());
  save(measured.departure, saved.mutable_departure());
  saved.mutable_levels()->Assign(measured.levels.begin(), measured.levels.end());
  saved.set_steps(measured.steps);
  saved.set_coverage(measured.coverage);
  saved.set_windows(measured.windows);
  saved.set_mean(measured.mean);
  saved.set_variance(measured.variance);
  *saved.mutable_moments() = moments_.state();
  return saved;
}

void Balancer::Load(const stored::v1::Balancing& saved) {
  const auto sketch = [](const auto& values) {
    Sketch loaded(values.begin(), values.end());
    loaded.resize(kSketchSize);
    return loaded;
  };
  state_ = saved;
  disagreement_.state() = {sketch(saved.own()),
                           sketch(saved.common()),
                           saved.steps(),
                           saved.coverage(),
                           sketch(saved.departure()),
                           saved.windows(),
                           saved.mean(),
                           saved.variance(),
                           {saved.levels().begin(), saved.levels().end()}};
  moments_.state() = saved.moments();
}

}  // namespace gradwire::client
