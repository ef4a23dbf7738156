#include "gradwire/training.h"

#include <array>
#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/errors.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "worker/client/exchange/auto_rounds.h"
#include "worker/client/exchange/edit_watch.h"
#include "worker/client/exchange/enrolment.h"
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

bool IsDue(const client::AutoRounds* auto_rounds, const TrainingOptions& options, uint64_t steps) {
  return auto_rounds != nullptr ? auto_rounds->Due(steps)
                                : std::cmp_greater_equal(steps, options.local_steps);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Replica>> Replica::Create(Group& group, Layout layout,
                                                         const TrainingOptions& options,
                                                         OptimizerMomentum momentum,
                                                         std::vector<FrozenTensor> frozen) {
  const std::shared_ptr<client::Session>& session = client::GroupAccess::session(group);
  auto enrolment = std::make_unique<client::Enrolment>(
      session, ExchangeSpec{ExchangeKind::kWeights, std::move(layout), {}, std::move(frozen)},
      options, momentum);
  ABSL_ASSIGN_OR_RETURN(client::Place place, enrolment->Look());
  ABSL_ASSIGN_OR_RETURN(auto participant,
                        client::ExchangeAccess::MakeParticipant(session, options.name,
                                                                std::move(place.spec), place.run));
  participant->set_fingerprint(options.fingerprint.value_or(0));
  return std::unique_ptr<Replica>(
      new Replica(client::ExchangeAccess::Wrap(session, std::move(participant)), options, momentum,
                  std::move(enrolment)));
}

std::unique_ptr<Replica> client::ExchangeAccess::Wrap(std::unique_ptr<Exchange> exchange,
                                                      const TrainingOptions& options) {
  return std::unique_ptr<Replica>(new Replica(std::move(exchange), options, {}, nullptr));
}

Replica::Replica(std::unique_ptr<Exchange> exchange, TrainingOptions options,
                 OptimizerMomentum momentum, std::unique_ptr<client::Enrolment> enrolment)
    : options_(std::move(options)),
      momentum_(momentum),
      exchange_(std::move(exchange)),
      enrolment_(std::move(enrolment)) {
  FollowRecipe();
}

Replica::~Replica() = default;

void Replica::FollowRecipe() {
  const Recipe& recipe = exchange_->spec().recipe;
  auto_rounds_ = recipe.automatic()
                     ? std::make_unique<client::AutoRounds>(
                           ParticipantOf(*exchange_), options_,
                           enrolment_ ? enrolment_->session()->options().on_choice : nullptr)
                     : nullptr;
  replaces_momentum_ = momentum_.present && recipe.uplink.momentum != 0;
  watch_ = std::make_unique<client::EditWatch>();
  ForgetSteps();
}

absl::Status Replica::MoveTo(const client::Place& place) {
  ABSL_ASSIGN_OR_RETURN(auto participant,
                        client::ExchangeAccess::MakeParticipant(
                            enrolment_->session(), options_.name, place.spec, place.run));
  participant->set_fingerprint(ParticipantOf(*exchange_).fingerprint());
  std::unique_ptr<client::Device> device = ParticipantOf(*exchange_).TakeDevice();
  client::ExchangeAccess::Replace(*exchange_, std::move(participant));
  FollowRecipe();
  return device ? ParticipantOf(*exchange_).UseDevice(std::move(device)) : absl::OkStatus();
}

absl::StatusOr<bool> Replica::Decide() {
  if (!enrolment_) return false;
  ABSL_ASSIGN_OR_RETURN(const auto place,
                        enrolment_->Decide(ParticipantOf(*exchange_).fingerprint()));
  if (place) ABSL_RETURN_IF_ERROR(MoveTo(*place));
  return place.has_value();
}

absl::Status Replica::CheckExamples(std::optional<uint64_t> examples) const {
  const bool votes = exchange_->spec().recipe.aggregation == Aggregation::kVote;
  return examples && votes ? client::ExamplesInVote() : absl::OkStatus();
}

absl::Status Replica::CountStep(std::span<const Slot> model, std::optional<uint64_t> examples) {
  if (model.size() != rates_.size()) {
    return Invalid("there are ", model.size(), " tensors, expected ", rates_.size());
  }
  ABSL_RETURN_IF_ERROR(CheckExamples(examples));
  for (size_t i = 0; i < model.size(); ++i) {
    if (model[i].present) rates_[i] = rates_[i].value_or(0) + model[i].rate;
  }
  if (examples && options_.aggregation != Aggregation::kMean) step_examples_ = examples;
  examples_ += step_examples_.value_or(1) * static_cast<uint64_t>(options_.processes.value_or(1));
  ++steps_;
  has_stepped_ = true;
  rewound_ = false;
  if (!std::exchange(unfinished_, true) && enrolment_)
    enrolment_->session()->NoteUnfinished(options_.name, true);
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
    if (!shared_anyway && layout[i].role == Role::kParameter && !participant.loaded().holds(i))
      unshared.push_back(i);
  }
  const std::vector<size_t> edited = store.Edited(model, unshared);
  for (const size_t i : edited) {
    // Signs are sent with the rate as their magnitude.
    rates_[i] = std::sqrt(store.SquaredChange(model, i) / static_cast<double>(layout[i].size()));
    if (auto_rounds_) store.NoteTrained(i);
  }
  return !edited.empty();
}

absl::StatusOr<bool> Replica::BeforeFirstStep(std::span<Slot> model) {
  if (steps_ > 0) return false;
  ABSL_ASSIGN_OR_RETURN(const bool other_run, Decide());
  client::Participant& participant = ParticipantOf(*exchange_);
  ABSL_ASSIGN_OR_RETURN(const bool offered, participant.OfferFirstWeights(model));
  if (!offered && (participant.joined() || !enrolment_)) return false;
  ABSL_RETURN_IF_ERROR(participant.PublishOwn(model));
  const uint32_t own = participant.store().BaseChecksum();
  ABSL_RETURN_IF_ERROR(Sync(model));
  watch_ = std::make_unique<client::EditWatch>();
  return other_run && participant.store().BaseChecksum() != own;
}

void Replica::Hold(size_t tensor) {
  client::Participant& participant = ParticipantOf(*exchange_);
  // A site that has restarted alone may load its first weights again, and must not turn the job
  // back.
  const bool rejoins = !has_stepped_ && exchange_->round() > 0;
  // The ranks of the round that is asked for the values would not be those that have loaded them.
  if (participant.joined() && !participant.samples_ranks())
    participant.HoldLoaded(tensor, rewound_ || rejoins);
}

void Replica::NoteChanges(const SampledChanges& changes) {
  const ExchangeSpec& spec = exchange_->spec();
  if (changes.edits.size() > spec.layout.size()) return;
  // Such rounds carry any change whole, and at once.
  const bool exact =
      ExchangeSpec{ExchangeKind::kReduce, {}, spec.recipe}.stateless() && !options_.overlap;
  const auto loads = watch_->Note(changes, spec.layout, {.fused = fused(), .rewound = rewound_});
  if (exact) return;
  for (const size_t i : loads) Hold(i);
}

absl::Status Replica::HoldEdits(std::span<const Slot> model, std::span<const size_t> touched) {
  client::Participant& participant = ParticipantOf(*exchange_);
  ABSL_RETURN_IF_ERROR(participant.Accept(model));
  if (!participant.joined() || exchange_->unfinished()) return absl::OkStatus();
  // Ranks that do not keep in step finish in different rounds, and their buffers must meet in one.
  const bool with_buffers =
      auto_rounds_ ? !(options_.recipe && options_.recipe->ratio) : steps_ == 0;
  const client::EditWatch::Finish finish = {steps_, rates_, touched, with_buffers};
  for (const size_t i :
       watch_->EditedAt(finish, participant.store(), model, exchange_->spec().layout))
    Hold(i);
  return absl::OkStatus();
}

std::vector<uint32_t> Replica::loaded() const { return ParticipantOf(*exchange_).loaded().list(); }

void Replica::ForgetSteps() {
  steps_ = examples_ = 0;
  rates_.assign(exchange_->spec().layout.size(), std::nullopt);
}

absl::Status Replica::Sync(std::span<Slot> model) {
  client::Participant& participant = ParticipantOf(*exchange_);
  if (enrolment_ && enrolment_->outside()) {
    ABSL_RETURN_IF_ERROR(participant.Accept(model));
    return participant.PublishOwn(model);
  }
  bool keeps_steps = false;
  if (auto_rounds_) {
    ABSL_ASSIGN_OR_RETURN(keeps_steps, auto_rounds_->Sync(model, steps_ > 0));
    if (auto_rounds_->overdue()) return RunRound(model, 1, /*last=*/false).status();
  } else {
    const auto state = steps_ > 0 ? client::ModelState::kLocalSteps : client::ModelState::kUnknown;
    ABSL_ASSIGN_OR_RETURN(const auto synced, participant.Sync(model, state));
    keeps_steps = synced.kept_local_steps;
  }
  if (!keeps_steps) ForgetSteps();
  // A worker that has come with the run's very weights means to go on.
  if (enrolment_ && enrolment_->undecided() &&
      participant.fingerprint() == participant.store().Checksum())
    return enrolment_->Resume().status();
  return absl::OkStatus();
}

bool Replica::round_is_due() const { return IsDue(auto_rounds_.get(), options_, steps_ + 1); }

bool Replica::needs_model() const {
  return round_is_due() || exchange_->unfinished() || (enrolment_ && enrolment_->undecided());
}

std::optional<RoundPlan> Replica::plan() const {
  return auto_rounds_ ? auto_rounds_->plan() : std::nullopt;
}

absl::Status Replica::AfterLocalStep(std::span<const Slot> model,
                                     std::optional<uint64_t> examples) {
  ABSL_RETURN_IF_ERROR(CountStep(model, examples));
  ABSL_RETURN_IF_ERROR(ParticipantOf(*exchange_).Poll());
  return auto_rounds_ ? auto_rounds_->KeepInStep(steps_) : absl::OkStatus();
}

absl::StatusOr<std::optional<RoundOutcome>> Replica::AfterStep(std::span<Slot> model,
                                                               std::optional<uint64_t> examples,
                                                               int threads) {
  if (enrolment_ && enrolment_->undecided()) ABSL_RETURN_IF_ERROR(BeforeFirstStep(model).status());
  // The last round was cut short, so this step started from weights that are out of date.
  if (!auto_rounds_ && exchange_->unfinished()) {
    ABSL_RETURN_IF_ERROR(exchange_->Sync(model));
    ForgetSteps();
    return std::nullopt;
  }
  ABSL_RETURN_IF_ERROR(CountStep(model, examples));
  std::optional<RoundOutcome> outcome;
  if (IsDue(auto_rounds_.get(), options_, steps_)) {
    ABSL_ASSIGN_OR_RETURN(outcome, RunRound(model, threads, /*last=*/false));
  } else {
    ABSL_RETURN_IF_ERROR(ParticipantOf(*exchange_).Poll());
  }
  if (auto_rounds_) ABSL_RETURN_IF_ERROR(auto_rounds_->KeepInStep(steps_));
  return outcome;
}

absl::StatusOr<std::optional<RoundOutcome>> Replica::RunRound(std::span<Slot> model, int threads,
                                                              bool last) {
  client::Participant& participant = ParticipantOf(*exchange_);
  const bool loading = !participant.loaded().empty();
  if (loading) participant.ReleaseNonFinite(model);
  if (steps_ > 0) ABSL_RETURN_IF_ERROR(NoteEdits(model).status());
  if (auto_rounds_) {
    if (!last) ABSL_RETURN_IF_ERROR(auto_rounds_->Check(steps_));
    ABSL_ASSIGN_OR_RETURN(const bool has_turn, auto_rounds_->AwaitTurn(model, last));
    if (!has_turn) return std::nullopt;
    const client::AutoRounds::Steps steps = {steps_, examples_, step_examples_.has_value()};
    ForgetSteps();
    return auto_rounds_->Turn(model, steps, threads, last);
  }
  // Each push about loaded values depends on the result before it, so these rounds do not overlap.
  if (loading && exchange_->ahead())
    ABSL_RETURN_IF_ERROR(participant.Sync(model, client::ModelState::kLocalSteps).status());
  if (steps_ > 0) DescribeSteps(model);
  const StepOptions options = {.examples = step_examples_ ? std::optional(examples_) : std::nullopt,
                               .threads = threads,
                               .coding = options_.coding.value_or(Coding::kGolomb),
                               .weight = examples_};
  const client::StepFacts facts = {
      .last = last, .neutral = step_examples_ ? options_.examples_optional : !has_stepped_};
  ForgetSteps();
  using Outcome = absl::StatusOr<std::optional<RoundOutcome>>;
  Outcome outcome = options_.overlap && !loading ? participant.StepAhead(model, options, facts)
                                                 : Outcome(participant.Step(model, options, facts));
  if (IsBadUpdate(outcome.status())) {
    exchange_->Skip(model, std::string(outcome.status().message())).IgnoreError();
  }
  return outcome;
}

// Ranks may have taken different numbers of steps, so one that has finished goes on with idle
// pushes until a round has had every rank's last.
absl::Status Replica::FinishExplicitly(std::span<Slot> model, int threads) {
  using client::Finishing;
  client::Participant& participant = ParticipantOf(*exchange_);
  if (exchange_->unfinished() || steps_ == 0) ABSL_RETURN_IF_ERROR(Sync(model));
  uint64_t examples = examples_;
  for (bool unsent = steps_ > 0;;) {
    if (participant.TakeDeclined() && !unsent) {
      ABSL_RETURN_IF_ERROR(NoteEdits(model).status());
      // Buffers are part of every push.
      for (size_t i = 0; i < rates_.size(); ++i) {
        if (exchange_->spec().layout[i].role == Role::kBuffer) rates_[i] = 0;
      }
      steps_ = 1;
      examples = step_examples_.value_or(1);
      unsent = true;
    }
    if (unsent) {
      examples_ = examples;
      ABSL_RETURN_IF_ERROR(RunRound(model, threads, /*last=*/true).status());
      if (exchange_->ahead()) ABSL_RETURN_IF_ERROR(Sync(model));
      // A push that misses its round returns to the residual, and is made again.
      unsent = participant.finishing() == Finishing::kTraining;
    } else if (participant.samples_ranks()) {
      // A round that samples its ranks cannot tell whether all have finished.
      return Conclude();
    } else if (participant.finishing() == Finishing::kAllShared) {
      return absl::OkStatus();
    } else {
      ABSL_RETURN_IF_ERROR(participant.Idle(model));
    }
  }
}

absl::Status Replica::Finish(std::span<Slot> model, int threads) {
  if (enrolment_ && enrolment_->undecided()) ABSL_RETURN_IF_ERROR(BeforeFirstStep(model).status());
  client::Participant& participant = ParticipantOf(*exchange_);
  participant.TakeDeclined();
  ABSL_RETURN_IF_ERROR(HoldEdits(model));
  participant.ReleaseNonFinite(model);
  if (steps_ == 0 && !exchange_->unfinished()) {
    ABSL_ASSIGN_OR_RETURN(const bool edited, NoteEdits(model));
    if (edited) {
      steps_ = 1;
      examples_ = step_examples_.value_or(1);
    }
  }
  if (auto_rounds_ && steps_ > 0)
    ABSL_RETURN_IF_ERROR(RunRound(model, threads, /*last=*/true).status());
  ABSL_RETURN_IF_ERROR(auto_rounds_ ? auto_rounds_->Finish(model, threads)
                                    : FinishExplicitly(model, threads));
  participant.ResumeTraining();
  watch_ = std::make_unique<client::EditWatch>();
  if (std::exchange(unfinished_, false) && enrolment_)
    enrolment_->session()->NoteUnfinished(options_.name, false);
  return absl::OkStatus();
}

absl::Status Replica::Conclude() {
  if (!enrolment_ || enrolment_->outside()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(enrolment_->Finish());
  unfinished_ = false;
  enrolment_->session()->NoteUnfinished(options_.name, false);
  return absl::OkStatus();
}

bool Replica::gives_extras() const {
  const client::Participant& participant = ParticipantOf(*exchange_);
  return enrolment_ && participant.joined() &&
         (participant.open().rank() == 0 || !participant.awaits_all());
}

absl::Status Replica::ShareExtras(const Extras& extras) {
  return gives_extras() ? enrolment_->ShareExtras(ParticipantOf(*exchange_).open().run(), extras)
                        : absl::OkStatus();
}

uint64_t Replica::rollbacks() const { return ParticipantOf(*exchange_).followed_rollbacks(); }

bool Replica::rewinds() const {
  return enrolment_ && has_stepped_ && !exchange_->unfinished() &&
         !ParticipantOf(*exchange_).failed();
}

std::string Replica::SaveState() const {
  stored::v1::LocalSteps steps;
  steps.set_steps(steps_);
  steps.set_examples(examples_);
  if (step_examples_) steps.set_step_examples(*step_examples_);
  *steps.mutable_watched() = watch_->history();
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
  if (rewinds()) {
    rewound_ = true;
    return ParticipantOf(*exchange_).PassOverState(parts[1]);
  }
  if (enrolment_ && enrolment_->undecided()) {
    ABSL_ASSIGN_OR_RETURN(const bool own_run, ParticipantOf(*exchange_).IsOwnRun(parts[1]));
    if (own_run) {
      ABSL_ASSIGN_OR_RETURN(const auto place, enrolment_->Resume());
      if (place) ABSL_RETURN_IF_ERROR(MoveTo(*place));
    } else if (other_job == OtherJob::kCarryOver) {
      ABSL_RETURN_IF_ERROR(Decide().status());
    }
  }
  client::Participant& participant = ParticipantOf(*exchange_);
  ABSL_RETURN_IF_ERROR(participant.LoadState(
      parts[1], other_job, /*any_recipe=*/!options_.compressor && !options_.recipe));
  ForgetSteps();
  watch_ = std::make_unique<client::EditWatch>(steps.watched());
  steps_ = steps.steps();
  examples_ = steps.examples();
  if (steps.has_step_examples()) step_examples_ = steps.step_examples();
  if (auto_rounds_) auto_rounds_->Load(steps.pacing());
  for (const auto& [tensor, rate] : steps.rates()) {
    if (tensor >= rates_.size()) continue;
    rates_[tensor] = rate;
    if (auto_rounds_) participant.store().NoteTrained(tensor);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
