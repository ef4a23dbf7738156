#include "gradwire/exchange.h"

#include <utility>
#include <vector>

#include "common/base/sha256.h"
#include "common/tensor/kernels.h"
#include "proto/convert.h"
#include "proto/policy.h"
#include "worker/client/exchange/driver.h"
#include "worker/client/session/group_access.h"

namespace gradwire {
namespace {

std::vector<MutableTensorView> ViewsOf(std::span<const Slot> slots) {
  std::vector<MutableTensorView> views;
  views.reserve(slots.size());
  for (const Slot& slot : slots) views.push_back(slot.values);
  return views;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Exchange>> Exchange::Create(Group& group, const std::string& name,
                                                           ExchangeSpec spec) {
  constexpr size_t kMaxSpecBytes = kMaxMessageBytes - 1024;
  ABSL_RETURN_IF_ERROR(group.status());
  ABSL_RETURN_IF_ERROR(ValidateName("exchange", name));
  if (spec.layout.empty()) return Invalid("the layout has no tensors");
  ABSL_RETURN_IF_ERROR(Validate(spec));
  if (const size_t bytes = ToProto(spec).ByteSizeLong(); bytes > kMaxSpecBytes) {
    return Invalid("the tensors' names and shapes take ", bytes, " bytes; the limit is ",
                   kMaxSpecBytes);
  }
  return std::unique_ptr<Exchange>(new Exchange(std::make_unique<client::Driver>(
      client::GroupAccess::session(group), name, std::move(spec))));
}

Exchange::Exchange(std::unique_ptr<client::Driver> driver) : driver_(std::move(driver)) {}

Exchange::~Exchange() = default;

absl::Status Exchange::Accept(std::span<const Slot> slots) {
  ABSL_RETURN_IF_ERROR(driver_->session().Check());
  driver_->participant().ForgetModel();
  return CheckFitsLayout(spec().layout, ViewsOf(slots));
}

// It costs a pass over the residual, so it is done seldom enough to take under 1% of the time.
void Exchange::MeasureResidual() {
  const absl::Time start = SteadyNow();
  if (start < next_measure_ || spec().stateless()) return;
  double squared_norm = 0;
  for (size_t i = 0; i < spec().layout.size(); ++i)
    squared_norm += kernels::SumOfSquares(residual(i));
  driver_->session().meter().MeasureResidual(driver_->exchange(), squared_norm);
  next_measure_ = start + std::max(absl::Milliseconds(500), 100 * (SteadyNow() - start));
}

absl::StatusOr<RoundOutcome> Exchange::Finish(std::span<Slot> slots) {
  ahead_ = false;
  client::Participant& participant = driver_->participant();
  ABSL_RETURN_IF_ERROR(driver_->Run());
  ABSL_RETURN_IF_ERROR(driver_->Timed([&] {
    participant.WriteModel(ViewsOf(slots));
    const std::vector<CompressedTensor> aggregate = participant.TakeAggregate();
    for (size_t i = 0; i < aggregate.size(); ++i) {
      slots[i].present = !aggregate[i].absent();
      Expand(aggregate[i], slots[i].values);
    }
    MeasureResidual();
    return absl::OkStatus();
  }));
  return participant.outcome();
}

absl::Status Exchange::Sync(std::span<Slot> slots) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(driver_->participant().Sync(ViewsOf(slots)));
  return Finish(slots).status();
}

absl::StatusOr<RoundOutcome> Exchange::Step(std::span<Slot> slots, const StepOptions& options) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(driver_->Timed([&] { return driver_->participant().Push(slots, options); }));
  return Finish(slots);
}

absl::StatusOr<std::optional<RoundOutcome>> Exchange::StepAhead(std::span<Slot> slots,
                                                                const StepOptions& options) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (spec().kind != ExchangeKind::kWeights || options.undo_if_skipped ||
      driver_->session().options().participation != 1) {
    return Invalid("overlap needs a weights exchange in which every rank takes part in each round");
  }
  if (unfinished()) return Refused("round ", round() + 1, " is unfinished; call Sync first");
  client::Participant& participant = driver_->participant();
  // First, because the update is the change from the weights that the last round is about to move.
  Whole<v1::Push> push;
  ABSL_RETURN_IF_ERROR(driver_->Timed([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(push, participant.Compress(slots, options));
    return absl::OkStatus();
  }));
  std::optional<RoundOutcome> before;
  if (std::exchange(ahead_, false)) {
    if (absl::Status finished = driver_->Run(); !finished.ok()) {
      participant.TakeBack(push);
      return finished;
    }
    before = participant.outcome();
  }
  ABSL_RETURN_IF_ERROR(driver_->Timed([&] { return participant.Submit(std::move(push)); }));
  ABSL_RETURN_IF_ERROR(driver_->Start());
  ahead_ = true;
  ABSL_RETURN_IF_ERROR(driver_->Timed([&] {
    participant.WriteModel(ViewsOf(slots));
    MeasureResidual();
    return absl::OkStatus();
  }));
  return before;
}

absl::StatusOr<RoundOutcome> Exchange::Skip(std::span<Slot> slots, const std::string& reason) {
  ABSL_RETURN_IF_ERROR(Accept(slots));
  if (ahead_) ABSL_RETURN_IF_ERROR(Finish(slots).status());
  ABSL_RETURN_IF_ERROR(driver_->participant().Skip(reason));
  return Finish(slots);
}

absl::Status Exchange::AwaitTurn(std::span<Slot> slots, uint64_t until_round) {
  if (driver_->session().options().participation == 1) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Accept(slots));
  ABSL_RETURN_IF_ERROR(driver_->participant().AwaitTurn(until_round));
  return Finish(slots).status();
}

bool Exchange::CanFuse(std::span<const Slot> slots) const {
  return !unfinished() && CheckFitsLayout(spec().layout, ViewsOf(slots)).ok() &&
         driver_->participant().CanFuse(slots);
}

uint64_t Exchange::round() const { return driver_->participant().version(); }

bool Exchange::unfinished() const {
  return !ahead_ && (driver_->participant().pushing() || driver_->participant().catching_up());
}

const ExchangeSpec& Exchange::spec() const { return driver_->participant().spec(); }

std::span<const float> Exchange::residual(size_t tensor) const {
  return driver_->participant().uplink().state().feedback.at(tensor).residual();
}

std::string Exchange::WeightsSha256() const {
  std::vector<std::string_view> parts;
  if (const std::optional<Weights>& weights = driver_->participant().weights()) {
    for (size_t i = 0; i < spec().layout.size(); ++i) parts.push_back(weights->tensor(i).bytes());
  }
  return Sha256Hex(parts);
}

std::string Exchange::SaveState() const { return driver_->participant().SaveState(); }

absl::Status Exchange::LoadState(std::string_view state, OtherJob other_job) {
  ABSL_RETURN_IF_ERROR(driver_->session().Check());
  ABSL_RETURN_IF_ERROR(driver_->participant().LoadState(state, other_job));
  driver_->Disconnect();
  ahead_ = false;
  return absl::OkStatus();
}

}  // namespace gradwire
