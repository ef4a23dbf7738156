#include "common/round/push_rule.h"

namespace gradwire {

std::unique_ptr<PushRule> MakeAnchoredRule(const ExchangeSpec& spec);
std::unique_ptr<PushRule> MakeExplicitRule(const ExchangeSpec& spec, int world_size, uint32_t rank);

std::unique_ptr<PushRule> MakePushRule(const ExchangeSpec& spec, int world_size, uint32_t rank) {
  if (spec.recipe.automatic()) return MakeAnchoredRule(spec);
  return MakeExplicitRule(spec, world_size, rank);
}

void PushRule::Forget(Vectors& vectors, Places places) {
  for (const Vector vector : Unsent()) vectors.Clear(places, vector);
}

// What was left of a tensor's changes does not apply to its replacement.
void PushRule::Absorb(Vectors& vectors, std::span<const CompressedTensor> result,
                      const Absorption& absorption) {
  const auto replaced = [&](size_t i) { return result[i].replaces && is_parameter(i); };
  if (const std::vector<size_t> places = PlacesWhere(layout(), replaced); !places.empty())
    Forget(vectors, places);
  const auto grounded = PlacesWhere(layout(), [&](size_t i) { return vectors.Has(i, kGround); });
  if (!absorption.ground_decay) {
    if (!grounded.empty()) vectors.Clear(grounded, kGround);
    return;
  }
  if (*absorption.ground_decay < 1)
    vectors.Accumulate(grounded, kGround, *absorption.ground_decay, {kGround, 0});
  vectors.Add(kGround, ChangesIn(result), 1);
}

// The step is implicit, and shrinks what waits to be sent too. Pulling on the ground alone would
// pile up in a residual, and overshoot.
void PushRule::PullBack(Vectors& vectors, Places places, Vector to, const Correction& correction) {
  if (correction.pull == 0) return;
  const double kept = 1 / (1 + correction.pull);
  vectors.Accumulate(places, to, static_cast<float>(kept),
                     {kGround, (kept - 1) * correction.ground_scale});
}

void PushRule::TakeBack(Vectors& vectors, std::span<const CompressedTensor> sent,
                        bool /*skipped*/) {
  if (!MethodOf(spec_.recipe.uplink).sends_signs())
    vectors.Add(Vector::kResidual, ChangesIn(sent), 1);
}

std::vector<CompressedTensor> PushRule::ChangesIn(std::span<const CompressedTensor> tensors) const {
  std::vector<CompressedTensor> changes = Absent(layout());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_parameter(i) && !tensors[i].replaces) changes[i] = tensors[i];
  }
  return changes;
}

std::vector<CompressedTensor> PushRule::SendLargest(
    Vectors& vectors, Places places, std::optional<Term> addend,
    absl::FunctionRef<RoundSettings(size_t tensor)> settings) const {
  std::vector<CompressedTensor> sent =
      vectors.Select(places, addend, spec_.recipe.uplink, settings);
  vectors.Add(Vector::kResidual, sent, -1);
  return sent;
}

// A buffer travels as a replacement, so that a late change cannot carry a variance below zero. Most
// buffers never change, and then cost one byte.
void PushRule::SendBuffers(Vectors& vectors, Places places,
                           std::vector<CompressedTensor>& sent) const {
  for (const size_t i : places) sent[i].form = SparseForm{};
  vectors.Read(vectors.Edited(places), Vector::kModel, [&](size_t i, const Update& buffer) {
    sent[i] = Replacement(buffer.values, HeldAs(layout()[i].dtype));
  });
}

}  // namespace gradwire
