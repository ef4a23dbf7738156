// A participant's saved state. Its parts: the record, the published weights, the payload of an
// unfinished push, the encoder's state, and the payload of a queued push if there is one. A
// sharded site's has neither weights nor the encoder's state.
#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/errors.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "proto/convert.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {
namespace {

constexpr ArchiveFormat kWorkerStateFormat = {"GWX", 1, "worker state"};

struct SavedState {
  stored::v1::Worker worker;
  std::vector<std::string_view> parts;
};

absl::StatusOr<SavedState> ReadState(std::string_view bytes) {
  SavedState saved;
  ABSL_ASSIGN_OR_RETURN(saved.parts, ReadArchive(kWorkerStateFormat, bytes));
  if (saved.parts.size() < 3 || !saved.worker.ParseFromString(saved.parts[0]) ||
      (saved.worker.has_queued() && saved.parts.size() < 4))
    return Damaged("the worker state is unreadable");
  return saved;
}

bool IsOfRun(const stored::v1::Worker& worker, const v1::Open& open) {
  return worker.generation() == open.generation() &&
         (!open.has_run() || worker.run() == open.run());
}

// `saved` with what need not be the same in another job taken from `own`.
ExchangeSpec CarriedOver(ExchangeSpec saved, const ExchangeSpec& own, bool any_recipe) {
  if (any_recipe && !saved.recipe.automatic() && saved.recipe.uplink.momentum == 0)
    saved.recipe = own.recipe;
  saved.recipe.guard = own.recipe.guard;
  saved.recipe.lenient_guard = own.recipe.lenient_guard;
  for (size_t i = 0; i < std::min(saved.layout.size(), own.layout.size()); ++i) {
    DType& dtype = saved.layout[i].dtype;
    const DType wanted = own.layout[i].dtype;
    if (!IsFloat(dtype) && !IsFloat(wanted) && std::max(dtype, wanted) == DType::kIntegerAsFloat64)
      dtype = wanted;
  }
  return saved;
}

absl::StatusOr<Weights> ReadWeights(std::string_view payload, const Layout& saved,
                                    const Layout& own) {
  ABSL_ASSIGN_OR_RETURN(const auto records, DecodeWeights(saved, payload));
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < own.size(); ++i)
    Expand(records[i], tensors.emplace_back(own[i].size(), HeldAs(own[i].dtype)).mutable_view());
  return Weights::FromTensors(std::move(tensors));
}

// Only its changes to parameters go back into a residual.
absl::StatusOr<std::string> WithoutBuffers(std::string_view payload, const Layout& layout) {
  if (payload.empty()) return "";
  ABSL_ASSIGN_OR_RETURN(auto tensors, DecodePayload(payload, layout));
  for (size_t i = 0; i < layout.size(); ++i) {
    if (layout[i].role == Role::kBuffer) tensors[i] = {tensors[i].size, AbsentForm{}};
  }
  return EncodePayload(tensors);
}

}  // namespace

// What has arrived and has not been applied is left out, and asked for again after loading. The
// state therefore does not depend on how far the I/O thread has come.
std::string Participant::SaveState() {
  transport_->Pause();
  const v1::Open& open = client_.open();
  const std::optional<OutgoingPush>& pending = restored_.push ? restored_.push : client_.push();
  stored::v1::Worker worker;
  *worker.mutable_spec() = open.spec();
  // Weights that the server has not confirmed belong to no job yet.
  const bool confirmed =
      provenance_ == Provenance::kServer || provenance_ == Provenance::kCheckpoint;
  worker.set_generation(confirmed ? open.generation() : 0);
  worker.set_rank(open.rank());
  worker.set_version(version_);
  worker.set_earlier_rounds(earlier_rounds_);
  worker.set_pushed_round(pushed_round_);
  worker.set_sequence(sequence_);
  worker.set_rollbacks(rollbacks_);
  worker.set_run(open.run());
  if (!loaded_.empty()) *worker.mutable_loads() = loaded_.Save();
  if (chain_checksum_) worker.set_base_checksum(*chain_checksum_);
  worker.set_ahead(ahead_ || restored_.ahead || queued_);
  if (pending) *worker.mutable_pending() = pending->head;
  worker.set_pending_counted(pending && !pending->payload);
  if (queued_) *worker.mutable_queued() = queued_->head;
  worker.set_residual_share(store().shares().residual);
  worker.set_push_share(store().shares().push);
  worker.set_sharded(sharded());
  for (size_t i = 0; sharded() && i < spec_.layout.size(); ++i)
    worker.add_trains(store().trains(i));
  const std::string record = worker.SerializeAsString();
  const std::string weights = store().has_weights() && !sharded() ? store().EncodeWeights() : "";
  std::vector<std::string_view> parts = {record, weights, ""};
  if (pending && pending->payload) parts[2] = *pending->payload;
  const std::shared_ptr<const CompressorState> unsent = sharded() ? nullptr : store().Unsent();
  if (unsent) std::ranges::copy(unsent->Parts(), std::back_inserter(parts));
  if (queued_) parts.push_back(*queued_->payload);
  std::string state = WriteArchive(kWorkerStateFormat, parts);
  if (ahead_ && transport_->Check().ok()) transport_->Begin();
  return state;
}

absl::StatusOr<bool> Participant::IsOwnRun(std::string_view bytes) const {
  ABSL_ASSIGN_OR_RETURN(const SavedState saved, ReadState(bytes));
  return IsOfRun(saved.worker, client_.open());
}

absl::Status Participant::PassOverState(std::string_view bytes) {
  ABSL_ASSIGN_OR_RETURN(const SavedState saved, ReadState(bytes));
  if (saved.worker.generation() == 0 || IsOfRun(saved.worker, client_.open()))
    return absl::OkStatus();
  transport_->Tell(
      absl::StrCat("rank ", client_.open().rank(),
                   " does not use its saved weights, because it has already trained in another "
                   "run; load the model's own state at every site to go on from them"));
  return absl::OkStatus();
}

absl::Status Participant::LoadState(std::string_view bytes, OtherJob other_job, bool any_recipe) {
  ABSL_RETURN_IF_ERROR(transport_->Check());
  const DefaultFloatMode float_mode;
  ABSL_ASSIGN_OR_RETURN(const SavedState read, ReadState(bytes));
  const auto& [worker, parts] = read;
  const v1::Open& open = client_.open();
  const bool same_job = IsOfRun(worker, open);
  ABSL_ASSIGN_OR_RETURN(const ExchangeSpec saved, FromProto(worker.spec()));
  if (const absl::Status same =
          CheckSameSpec(same_job ? saved : CarriedOver(saved, spec_, any_recipe), spec_);
      !same.ok()) {
    return Refused("this worker does not match its saved state: ", same.message());
  }
  if (const absl::Status same = CheckSameNames(saved.layout, spec_.layout); !same.ok())
    transport_->Tell(
        absl::StrCat("the saved tensors are matched by their places: ", same.message()));
  if (worker.sharded() && !sharded())
    return Refused("the state was saved by a sharded site, and needs a model that is sharded too");
  if (worker.sharded() && std::cmp_not_equal(worker.trains_size(), spec_.layout.size()))
    return Damaged("the worker state is unreadable");
  if (!same_job && worker.generation() != 0 && other_job == OtherJob::kRefuse) {
    return Refused("the state was saved in a run of job ", Quote(open.job()),
                   worker.generation() == open.generation()
                       ? " that a later run has followed"
                       : " that the server does not have: it came back without its state, or the "
                         "job was deleted or restarted");
  }
  std::optional<Weights> weights;
  if (holds_weights() && !worker.sharded() && (same_job || !parts[1].empty())) {
    ABSL_ASSIGN_OR_RETURN(weights, ReadWeights(parts[1], saved.layout, spec_.layout));
  }
  // Another rank's residual is that rank's to send, and would otherwise be counted twice.
  const bool own = worker.rank() == open.rank();
  CompressorState state(spec_.layout, spec_.recipe.uplink);
  std::optional<OutgoingPush> pending;
  std::optional<OutgoingPush> queued;
  if (own && !worker.sharded())
    ABSL_RETURN_IF_ERROR(
        state.Restore(std::span(parts).subspan(3, parts.size() - (worker.has_queued() ? 4 : 3))));
  const auto read_push = [&](v1::Push head,
                             std::string_view payload) -> absl::StatusOr<OutgoingPush> {
    // Earlier releases did not say whether examples were counted, and the first named no base.
    if (!read.worker.has_run()) head.set_neutral(true);
    if (weights && !head.has_base_checksum()) {
      head.set_base_version(read.worker.version());
      head.set_base_checksum(weights->BaseChecksum());
    }
    ABSL_ASSIGN_OR_RETURN(std::string kept,
                          same_job ? std::string(payload) : WithoutBuffers(payload, saved.layout));
    return client_.MakePush(std::move(head), Share(std::move(kept)), spec_.layout);
  };
  if (own && worker.pending_counted()) {
    pending = {worker.pending(), nullptr};
  } else if (own && worker.has_pending()) {
    ABSL_ASSIGN_OR_RETURN(pending, read_push(worker.pending(), parts[2]));
  }
  if (own && worker.has_queued()) {
    ABSL_ASSIGN_OR_RETURN(queued, read_push(worker.queued(), parts.back()));
  }

  transport_->Disconnect();
  supplier_.reset();
  DropLoaded();
  if (same_job) client_.mutable_open().set_run(worker.run());
  ABSL_RETURN_IF_ERROR(
      store().MoveAnchor(spec_.recipe.automatic() && pending ? pending->payload : nullptr,
                         {worker.residual_share(), worker.push_share()}));
  if (worker.sharded()) {
    const std::vector<bool> trains(worker.trains().begin(), worker.trains().end());
    device_->Restore(own ? std::optional(trains) : std::nullopt);
  } else {
    store().Load(std::move(weights), std::move(state));
  }
  if (own) loaded_.Load(worker.loads(), spec_.layout.size(), same_job);
  UpdateLeftAlone();
  for (const uint32_t tensor : spec_.recipe.automatic() ? loaded_.list() : std::vector<uint32_t>())
    store().NoteTrained(tensor);
  version_ = same_job ? worker.version() : 0;
  pushed_round_ = same_job ? worker.pushed_round() : 0;
  sequence_ = same_job && own ? worker.sequence() : 0;
  earlier_rounds_ = worker.earlier_rounds() + (same_job ? 0 : worker.version());
  chain_checksum_ =
      same_job && worker.has_base_checksum() ? std::optional(worker.base_checksum()) : std::nullopt;
  // Weights that no server has confirmed were never more than this rank's own.
  const bool of_a_job = store().has_weights() && (worker.generation() != 0 || earlier_rounds_ > 0);
  provenance_ = same_job   ? Provenance::kCheckpoint
                : of_a_job ? Provenance::kOtherJob
                           : Provenance::kOwn;
  repeats_until_ = 0;
  ahead_ = false;
  diverged_ = absl::OkStatus();
  rollbacks_ = worker.rollbacks();
  client_.Reset(version_, same_job ? std::optional(rollbacks_) : std::nullopt);
  restored_ = {};
  queued_.reset();
  finishing_ =
      same_job && pending && pending->head.last() ? Finishing::kPushed : Finishing::kTraining;
  // The anchor stays as it is until Rejoin has read the model's steps from it.
  if (same_job || spec_.recipe.automatic()) {
    restored_ = {.push = std::exchange(pending, std::nullopt),
                 .ahead = own && worker.ahead(),
                 .unsent = !same_job,
                 .foreign = !own};
  }
  if (same_job) queued_ = std::exchange(queued, std::nullopt);
  for (const auto& unsent : {pending, queued}) {
    if (unsent && !unsent->head.has_skip_reason())
      ABSL_RETURN_IF_ERROR(store().TakeBack(unsent->payload, /*skipped=*/false));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::client
