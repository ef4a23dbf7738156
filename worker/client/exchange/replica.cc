#include "gradwire/training.h"

#include <array>
#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/errors.h"
#include "common/compression/method.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "worker/client/exchange/auto_rounds.h"
#include "worker/client/exchange/exchange_access.h"
#include "worker/client/exchange/participant.h"
#include "worker/client/session/group_access.h"
#include "worker/client/session/session.h"

namespace gradwire {
namespace {

constexpr ArchiveFormat kReplicaFormat = {"GWR", 1, "optimizer state"};

client::Participant& ParticipantOf(Exchange& exchange) {
  return client::ExchangeAccess::participant(exchange);
}

absl::StatusOr<Recipe> RecipeForAuto(const TrainingOptions& options, OptimizerMomentum momentum) {
  ABSL_RETURN_IF_ERROR(Validate(options.recipe.value()));
  const auto spec = [](const Compressor& c) { return ExchangeSpec{.recipe = {.uplink = c}}; };
  const std::array<std::pair<const char*, bool>, 6> settings = {{
      {"compressor",
       !CheckSameSpec(spec(options.compressor), spec(TrainingOptions().compressor)).ok()},
      {"downlink", options.downlink.has_value()},
      {"aggregation", options.aggregation.has_value()},
      {"outer_rate", options.outer_rate != 1},
      {"outer_momentum", options.outer_momentum != 0},
      {"fused", options.fused},
  }};
  for (const auto& [name, set] : settings) {
    if (set) return Invalid(name, " cannot be set together with Auto, which chooses for itself");
  }
  Recipe recipe = AutoRecipe(momentum.of_sgd ? Rule::kAutoSgd : Rule::kAutoAdaptive);
  recipe.guard = options.guard;
  ABSL_RETURN_IF_ERROR(Validate(recipe));
  return recipe;
}

}  // namespace

absl::Status Validate(const Auto& recipe) {
  constexpr double kMaxRatio = 1e6;
  if (recipe.ratio && !(*recipe.ratio >= 1 && *recipe.ratio <= kMaxRatio))
    return Invalid("ratio must be from 1 to 1000000, not ", *recipe.ratio);
  if (recipe.max_lag_steps < 1)
    return Invalid("max_lag_steps must be at least 1, not ", recipe.max_lag_steps);
  return absl::OkStatus();
}

absl::StatusOr<Recipe> ChooseRecipe(const TrainingOptions& options, OptimizerMomentum momentum) {
  if (options.local_steps < 1) {
    return Invalid("local_steps must be at least 1, not ", options.local_steps);
  }
  if (options.recipe) return RecipeForAuto(options, momentum);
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
  recipe.guard = options.guard;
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
                                                         OptimizerMomentum momentum,
                                                         std::vector<FrozenTensor> frozen) {
  ABSL_ASSIGN_OR_RETURN(const Recipe recipe, ChooseRecipe(options, momentum));
  const GroupOptions& joined = client::GroupAccess::session(group)->options();
  if ((options.overlap || options.recipe) && joined.participation != 1) {
    return Invalid(options.recipe ? "Auto" : "overlap", " needs a participation of 1");
  }
  ABSL_ASSIGN_OR_RETURN(auto exchange, Exchange::Create(group, options.name,
                                                        {ExchangeKind::kWeights, std::move(layout),
                                                         recipe, std::move(frozen)}));
  return std::unique_ptr<Replica>(new Replica(std::move(exchange), options,
                                              momentum.present && recipe.uplink.momentum != 0,
                                              joined.on_choice));
}

Replica::Replica(std::unique_ptr<Exchange> exchange, const TrainingOptions& options,
                 bool replaces_momentum, std::function<void(std::string_view)> on_choice)
    : exchange_(std::move(exchange)),
      auto_rounds_(options.recipe ? std::make_unique<client::AutoRounds>(
                                        ParticipantOf(*exchange_), options, std::move(on_choice))
                                  : nullptr),
      local_steps_(static_cast<uint64_t>(options.local_steps)),
      overlap_(options.overlap),
      fused_(options.fused && options.local_steps == 1),
      coding_(options.coding.value_or(Coding::kGolomb)),
      replaces_momentum_(replaces_momentum) {
  ForgetSteps();
}

Replica::~Replica() = default;

absl::Status Replica::CountStep(std::span<const Slot> model, uint64_t examples) {
  if (model.size() != rates_.size()) {
    return Invalid("there are ", model.size(), " tensors, expected ", rates_.size());
  }
  for (size_t i = 0; i < model.size(); ++i) {
    if (model[i].present) rates_[i] = rates_[i].value_or(0) + model[i].rate;
  }
  examples_ += examples;
  ++steps_;
  ParticipantOf(*exchange_).CountOptimizerStep();
  if (auto_rounds_) auto_rounds_->NoteStep(model);
  return absl::OkStatus();
}

void Replica::DescribeSteps(std::span<Slot> model) const {
  for (size_t i = 0; i < std::min(model.size(), rates_.size()); ++i) {
    model[i].present = rates_[i].has_value();
    model[i].rate = rates_[i].value_or(0);
  }
}

absl::StatusOr<bool> Replica::NoteEdits(std::span<const Slot> model) {
  client::Participant& participant = ParticipantOf(*exchange_);
  ABSL_RETURN_IF_ERROR(participant.Accept(model));
  if (!participant.joined()) return false;
  client::ModelStore& store = participant.store();
  const Layout& layout = exchange_->spec().layout;
  std::vector<size_t> unshared;
  for (size_t i = 0; i < model.size(); ++i) {
    const bool shared_anyway = auto_rounds_ ? store.trains(i) : rates_[i].has_value();
    if (!shared_anyway && layout[i].role == Role::kParameter) unshared.push_back(i);
  }
  const std::vector<size_t> edited = store.Edited(model, unshared);
  for (const size_t i : edited) {
    // Signs are sent with the rate as their magnitude.
    rates_[i] = std::sqrt(store.SquaredChange(model, i) / static_cast<double>(layout[i].size()));
    if (auto_rounds_) store.NoteTrained(i);
  }
  return !edited.empty();
}

absl::Status Replica::BeforeFirstStep(std::span<Slot> model) {
  if (steps_ > 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const bool offered, ParticipantOf(*exchange_).OfferFirstWeights(model));
  return offered ? Sync(model) : absl::OkStatus();
}

void Replica::ForgetSteps() {
  steps_ = examples_ = 0;
  rates_.assign(exchange_->spec().layout.size(), std::nullopt);
}

absl::Status Replica::Sync(std::span<Slot> model) {
  bool keeps_steps = false;
  if (auto_rounds_) {
    ABSL_ASSIGN_OR_RETURN(keeps_steps, auto_rounds_->Sync(model, steps_ > 0));
    if (auto_rounds_->overdue()) return RunRound(model, 1, /*last=*/false).status();
  } else {
    const auto state = steps_ > 0 ? client::ModelState::kLocalSteps : client::ModelState::kUnknown;
    ABSL_ASSIGN_OR_RETURN(const auto synced, ParticipantOf(*exchange_).Sync(model, state));
    keeps_steps = synced.kept_local_steps;
  }
  if (!keeps_steps) ForgetSteps();
  return absl::OkStatus();
}

bool Replica::round_is_due() const {
  return auto_rounds_ ? auto_rounds_->Due(steps_ + 1) : steps_ + 1 >= local_steps_;
}

bool Replica::needs_model() const { return round_is_due() || exchange_->unfinished(); }

std::optional<RoundPlan> Replica::plan() const {
  return auto_rounds_ ? auto_rounds_->plan() : std::nullopt;
}

absl::Status Replica::AfterLocalStep(std::span<const Slot> model, uint64_t examples) {
  ABSL_RETURN_IF_ERROR(CountStep(model, examples));
  return ParticipantOf(*exchange_).Poll();
}

absl::StatusOr<std::optional<RoundOutcome>> Replica::AfterStep(std::span<Slot> model,
                                                               uint64_t examples, int threads) {
  // The last round was cut short, so this step started from weights that are out of date.
  if (!auto_rounds_ && exchange_->unfinished()) {
    ABSL_RETURN_IF_ERROR(exchange_->Sync(model));
    ForgetSteps();
    return std::nullopt;
  }
  ABSL_RETURN_IF_ERROR(CountStep(model, examples));
  if (auto_rounds_ ? auto_rounds_->Due(steps_) : steps_ >= local_steps_)
    return RunRound(model, threads, /*last=*/false);
  ABSL_RETURN_IF_ERROR(ParticipantOf(*exchange_).Poll());
  return std::nullopt;
}

absl::StatusOr<std::optional<RoundOutcome>> Replica::RunRound(std::span<Slot> model, int threads,
                                                              bool last) {
  if (steps_ > 0) ABSL_RETURN_IF_ERROR(NoteEdits(model).status());
  if (auto_rounds_) {
    if (!last) ABSL_RETURN_IF_ERROR(auto_rounds_->Check(steps_));
    ABSL_RETURN_IF_ERROR(auto_rounds_->AwaitTurn(model, last));
    const client::AutoRounds::Steps steps = {steps_, examples_};
    ForgetSteps();
    return auto_rounds_->Turn(model, steps, threads, last);
  }
  if (steps_ > 0) DescribeSteps(model);
  const StepOptions options = {.examples = examples_, .threads = threads, .coding = coding_};
  ForgetSteps();
  client::Participant& participant = ParticipantOf(*exchange_);
  using Outcome = absl::StatusOr<std::optional<RoundOutcome>>;
  Outcome outcome = overlap_ ? participant.StepAhead(model, options, last)
                             : Outcome(participant.Step(model, options, last));
  if (IsBadUpdate(outcome.status())) {
    exchange_->Skip(model, std::string(outcome.status().message())).IgnoreError();
  }
  return outcome;
}

// Ranks may have taken different numbers of steps, so one that has finished goes on with idle
// pushes until a round has had every rank's last.
absl::Status Replica::Finish(std::span<Slot> model, int threads) {
  using client::Finishing;
  client::Participant& participant = ParticipantOf(*exchange_);
  if (steps_ == 0 && !exchange_->unfinished()) {
    ABSL_ASSIGN_OR_RETURN(const bool edited, NoteEdits(model));
    if (edited) steps_ = examples_ = 1;
  }
  if (auto_rounds_) {
    if (steps_ > 0) ABSL_RETURN_IF_ERROR(RunRound(model, threads, /*last=*/true).status());
    ABSL_RETURN_IF_ERROR(auto_rounds_->Finish(model, threads));
    participant.ResumeTraining();
    return absl::OkStatus();
  }
  if (exchange_->unfinished() || steps_ == 0) ABSL_RETURN_IF_ERROR(Sync(model));
  // A push that misses its round returns to the residual, and is made again.
  const uint64_t examples = examples_;
  for (bool unsent = steps_ > 0; unsent; unsent = participant.finishing() == Finishing::kTraining) {
    examples_ = examples;
    ABSL_RETURN_IF_ERROR(RunRound(model, threads, /*last=*/true).status());
    if (overlap_) ABSL_RETURN_IF_ERROR(Sync(model));
  }
  // A round that samples its ranks cannot tell whether all have finished.
  while (participant.finishing() != Finishing::kAllShared && !participant.samples_ranks())
    ABSL_RETURN_IF_ERROR(participant.Idle(model));
  participant.ResumeTraining();
  return absl::OkStatus();
}

std::string Replica::SaveState() const {
  stored::v1::LocalSteps steps;
  steps.set_steps(steps_);
  steps.set_examples(examples_);
  for (uint32_t i = 0; i < rates_.size(); ++i) {
    if (const std::optional<double>& rate = rates_[i]) (*steps.mutable_rates())[i] = *rate;
  }
  if (auto_rounds_) *steps.mutable_pacing() = auto_rounds_->Save();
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
  if (auto_rounds_) auto_rounds_->Load(steps.pacing());
  for (const auto& [tensor, rate] : steps.rates()) {
    if (tensor < rates_.size()) rates_[tensor] = rate;
  }
  return absl::OkStatus();
}

}  // namespace gradwire
