#include "worker/client/schedule/schedule.h"

#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"

namespace gradwire::client {

Schedule::Schedule(Participant& participant, const TrainingOptions& options)
    : participant_(participant), options_(options) {
  TakeSteps();
}

Schedule::Steps Schedule::TakeSteps() {
  return std::exchange(
      steps_, {.rates = std::vector<std::optional<double>>(participant_.spec().layout.size())});
}

void Schedule::CountStep(std::span<const Slot> model, std::optional<uint64_t> examples) {
  for (size_t i = 0; i < model.size(); ++i) {
    if (model[i].present) steps_.rates[i] = steps_.rates[i].value_or(0) + model[i].rate;
  }
  if (examples && options_.aggregation != Aggregation::kMean) step_examples_ = examples;
  steps_.examples +=
      step_examples_.value_or(1) * static_cast<uint64_t>(options_.processes.value_or(1));
  ++steps_.count;
  has_stepped_ = true;
  participant_.CountOptimizerStep();
}

bool Schedule::NoteEdits() {
  if (!participant_.joined()) return false;
  const Layout& layout = participant_.spec().layout;
  Vectors& vectors = participant_.store().vectors();
  const std::vector<size_t> edited = vectors.Edited(PlacesWhere(layout, [&](size_t i) {
    return !IsShared(i) && layout[i].role == Role::kParameter && !participant_.loaded().holds(i);
  }));
  const std::vector<double> norms = vectors.SquaredNorms(edited, Vector::kChange);
  // Signs are sent with the rate as their magnitude.
  for (size_t n = 0; n < edited.size(); ++n)
    steps_.rates[edited[n]] = std::sqrt(norms[n] / static_cast<double>(layout[edited[n]].size()));
  participant_.store().NoteTrained(edited);
  return !edited.empty();
}

void Schedule::CountEditsAsStep() {
  steps_.count = 1;
  steps_.examples = step_examples_.value_or(1);
}

Schedule::Outcome Schedule::RunRound(std::span<Slot> model, int threads, bool last) {
  ABSL_RETURN_IF_ERROR(participant_.Accept(model));
  participant_.ReleaseNonFinite();
  if (steps_.count > 0) NoteEdits();
  return Share(model, threads, last);
}

absl::StatusOr<bool> Schedule::Finish(std::span<Slot> model, int threads) {
  ABSL_RETURN_IF_ERROR(participant_.Accept(model));
  participant_.ReleaseNonFinite();
  if (steps_.count == 0 && !participant_.unfinished() && NoteEdits()) CountEditsAsStep();
  ABSL_ASSIGN_OR_RETURN(const bool all_finished, ShareLast(model, threads));
  participant_.ResumeTraining();
  return all_finished;
}

stored::v1::LocalSteps Schedule::Save() const {
  stored::v1::LocalSteps saved;
  saved.set_steps(steps_.count);
  saved.set_examples(steps_.examples);
  if (step_examples_) saved.set_step_examples(*step_examples_);
  for (uint32_t i = 0; i < steps_.rates.size(); ++i) {
    if (const std::optional<double>& rate = steps_.rates[i]) (*saved.mutable_rates())[i] = *rate;
  }
  return saved;
}

void Schedule::Load(const stored::v1::LocalSteps& saved) {
  TakeSteps();
  steps_.count = saved.steps();
  steps_.examples = saved.examples();
  if (saved.has_step_examples()) step_examples_ = saved.step_examples();
  for (const auto& [tensor, rate] : saved.rates()) {
    if (tensor < steps_.rates.size()) steps_.rates[tensor] = rate;
  }
  participant_.store().NoteTrained(PlacesWhere(
      participant_.spec().layout, [&](size_t i) { return steps_.rates[i].has_value(); }));
}

}  // namespace gradwire::client
