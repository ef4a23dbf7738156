#include "gradwire/training.h"

#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/errors.h"
#include "common/compression/method.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "worker/client/exchange/exchange_access.h"
#include "worker/client/exchange/participant.h"
#include "worker/client/session/group_access.h"
#include "worker/client/session/session.h"

namespace gradwire {
namespace {

constexpr ArchiveFormat kReplicaFormat = {"GWR", 1, "optimizer state"};

}  // namespace

absl::StatusOr<Recipe> ChooseRecipe(const TrainingOptions& options, OptimizerMomentum momentum) {
  if (options.local_steps < 1) {
    return Invalid("local_steps must be at least 1, not ", options.local_steps);
  }
  Compressor uplink = options.compressor;
  ABSL_RETURN_IF_ERROR(Validate(uplink));
  if (uplink.momentum != 0 && momentum.present) {
    return Invalid("momentum is set in both the compressor and the optimizer, and would be ",
                   "applied twice; set it in one of them");
  }
  // Masking would leave no momentum at a density of 1, and local steps need theirs between rounds.
  if (MethodOf(uplink).Has("momentum") && uplink.density < 1 && options.local_steps == 1) {
    uplink.momentum = momentum.plain.value_or(uplink.momentum);
  }
  Recipe recipe = RecipeFor(uplink);
  recipe.aggregation = options.aggregation.value_or(recipe.aggregation);
  recipe.outer_rate = options.outer_rate;
  recipe.outer_momentum = options.outer_momentum;
  // Only a plain vote can be sent back as signs.
  if (MethodOf(recipe.downlink).sends_signs() &&
      (recipe.aggregation != Aggregation::kVote || recipe.has_outer_step())) {
    recipe.downlink = Dense();
  }
  recipe.downlink = options.downlink.value_or(recipe.downlink);
  ABSL_RETURN_IF_ERROR(Validate(recipe));
  return recipe;
}

absl::StatusOr<std::unique_ptr<Replica>> Replica::Create(Group& group, Layout layout,
                                                         const TrainingOptions& options,
                                                         OptimizerMomentum momentum) {
  ABSL_ASSIGN_OR_RETURN(const Recipe recipe, ChooseRecipe(options, momentum));
  if (options.overlap && client::GroupAccess::session(group)->options().participation != 1) {
    return Invalid("overlap needs a participation of 1");
  }
  ABSL_ASSIGN_OR_RETURN(
      auto exchange,
      Exchange::Create(group, options.name, {ExchangeKind::kWeights, std::move(layout), recipe}));
  return std::unique_ptr<Replica>(
      new Replica(std::move(exchange), options, momentum.present && recipe.uplink.momentum != 0));
}

Replica::Replica(std::unique_ptr<Exchange> exchange, const TrainingOptions& options,
                 bool replaces_momentum)
    : exchange_(std::move(exchange)),
      local_steps_(static_cast<uint64_t>(options.local_steps)),
      overlap_(options.overlap),
      fused_(options.fused && options.local_steps == 1),
      replaces_momentum_(replaces_momentum) {
  ForgetSteps();
}

void Replica::ForgetSteps() {
  steps_ = examples_ = 0;
  rates_.assign(exchange_->spec().layout.size(), std::nullopt);
}

absl::Status Replica::Sync(std::span<Slot> model) {
  const auto state = steps_ > 0 ? client::ModelState::kLocalSteps : client::ModelState::kUnknown;
  ABSL_ASSIGN_OR_RETURN(const auto synced,
                        client::ExchangeAccess::participant(*exchange_).Sync(model, state));
  if (!synced.kept_local_steps) ForgetSteps();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<RoundOutcome>> Replica::AfterStep(std::span<Slot> model,
                                                               uint64_t examples, int threads) {
  if (model.size() != rates_.size()) {
    return Invalid("there are ", model.size(), " tensors, expected ", rates_.size());
  }
  // The last round was cut short, so this step started from weights that are out of date.
  if (exchange_->unfinished()) {
    ABSL_RETURN_IF_ERROR(exchange_->Sync(model));
    ForgetSteps();
    return std::nullopt;
  }
  for (size_t i = 0; i < model.size(); ++i) {
    if (model[i].present) rates_[i] = rates_[i].value_or(0) + model[i].rate;
  }
  examples_ += examples;
  if (++steps_ < local_steps_) {
    ABSL_RETURN_IF_ERROR(client::ExchangeAccess::participant(*exchange_).Poll());
    return std::nullopt;
  }

  for (size_t i = 0; i < model.size(); ++i) {
    model[i].present = rates_[i].has_value();
    model[i].rate = rates_[i].value_or(0);
  }
  const StepOptions options = {.examples = examples_, .threads = threads};
  ForgetSteps();
  using Outcome = absl::StatusOr<std::optional<RoundOutcome>>;
  Outcome outcome =
      overlap_ ? exchange_->StepAhead(model, options) : Outcome(exchange_->Step(model, options));
  if (IsBadUpdate(outcome.status())) {
    exchange_->Skip(model, std::string(outcome.status().message())).IgnoreError();
  }
  return outcome;
}

std::string Replica::SaveState() const {
  stored::v1::LocalSteps steps;
  steps.set_steps(steps_);
  steps.set_examples(examples_);
  for (uint32_t i = 0; i < rates_.size(); ++i) {
    if (const std::optional<double>& rate = rates_[i]) (*steps.mutable_rates())[i] = *rate;
  }
  const std::string record = steps.SerializeAsString();
  const std::string exchange = exchange_->SaveState();
  return WriteArchive(kReplicaFormat, std::array<std::string_view, 2>{record, exchange});
}

absl::Status Replica::LoadState(std::string_view state, OtherJob other_job) {
  ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kReplicaFormat, state));
  stored::v1::LocalSteps steps;
  if (parts.size() != 2 || !steps.ParseFromString(parts[0])) {
    return Damaged("the optimizer state is unreadable");
  }
  ABSL_RETURN_IF_ERROR(exchange_->LoadState(parts[1], other_job));
  ForgetSteps();
  steps_ = steps.steps();
  examples_ = steps.examples();
  for (const auto& [tensor, rate] : steps.rates()) {
    if (tensor < rates_.size()) rates_[tensor] = rate;
  }
  return absl::OkStatus();
}

}  // namespace gradwire
