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

absl::Status Participant::LoadState(std::string_view bytes, OtherJob other_job) {
  ABSL_RETURN_IF_ERROR(transport_->Check());
  const DefaultFloatMode float_mode;
  ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kWorkerStateFormat, bytes));
  stored::v1::Worker worker;
  if (parts.size() < 3 || !worker.ParseFromString(parts[0]) ||
      (worker.has_queued() && parts.size() < 4)) {
    return Damaged("the worker state is unreadable");
  }
  ABSL_ASSIGN_OR_RETURN(const ExchangeSpec saved, FromProto(worker.spec()));
  if (const absl::Status same = CheckSameSpec(saved, spec_); !same.ok()) {
    return Refused("this worker does not match its saved state: ", same.message());
  }
  if (worker.sharded() && !sharded())
    return Refused("the state was saved by a sharded site, and needs a model that is sharded too");
  if (worker.sharded() && std::cmp_not_equal(worker.trains_size(), spec_.layout.size()))
    return Damaged("the worker state is unreadable");
  const v1::Open& open = client_.open();
  const bool same_job = worker.generation() == open.generation();
  if (!same_job && worker.generation() != 0 && other_job == OtherJob::kRefuse) {
    return Refused("the state was saved in a run of job ", Quote(open.job()),
                   " that the server does not have: it came back without its state, or the job was "
                   "deleted or restarted");
  }
  std::optional<Weights> weights;
  if (holds_weights() && !worker.sharded() && (same_job || !parts[1].empty())) {
    ABSL_ASSIGN_OR_RETURN(weights, Weights::Decode(spec_.layout, parts[1]));
  }
  // Another rank's residual is that rank's to send, and would otherwise be counted twice.
  const bool own = worker.rank() == open.rank();
  CompressorState state(spec_.layout, spec_.recipe.uplink);
  std::optional<OutgoingPush> pending;
  std::optional<OutgoingPush> queued;
  if (own && !worker.sharded())
    ABSL_RETURN_IF_ERROR(
        state.Restore(std::span(parts).subspan(3, parts.size() - (worker.has_queued() ? 4 : 3))));
  if (own && worker.pending_counted()) {
    pending = {worker.pending(), nullptr};
  } else if (own && worker.has_pending()) {
    ABSL_ASSIGN_OR_RETURN(
        pending, client_.MakePush(worker.pending(), Share(std::string(parts[2])), spec_.layout));
  }
  if (own && worker.has_queued()) {
    ABSL_ASSIGN_OR_RETURN(
        queued, client_.MakePush(worker.queued(), Share(std::string(parts.back())), spec_.layout));
  }

  transport_->Disconnect();
  StopSupplier();
  ABSL_RETURN_IF_ERROR(
      store().MoveAnchor(spec_.recipe.automatic() && pending ? pending->payload : nullptr,
                         {worker.residual_share(), worker.push_share()}));
  if (worker.sharded()) {
    const std::vector<bool> trains(worker.trains().begin(), worker.trains().end());
    device_->Restore(own ? std::optional(trains) : std::nullopt);
  } else {
    store().Load(std::move(weights), std::move(state));
  }
  version_ = same_job ? worker.version() : 0;
  pushed_round_ = same_job ? worker.pushed_round() : 0;
  sequence_ = same_job && own ? worker.sequence() : 0;
  earlier_rounds_ = worker.earlier_rounds() + (same_job ? 0 : worker.version());
  chain_checksum_ =
      same_job && worker.has_base_checksum() ? std::optional(worker.base_checksum()) : std::nullopt;
  provenance_ = same_job              ? Provenance::kCheckpoint
                : earlier_rounds_ > 0 ? Provenance::kOtherJob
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
    restored_ = {.push = std::move(pending),
                 .ahead = own && worker.ahead(),
                 .unsent = !same_job,
                 .foreign = !own};
    queued_ = std::move(queued);
    return absl::OkStatus();
  }
  for (const auto& unsent : {pending, queued}) {
    if (unsent && !unsent->head.has_skip_reason())
      ABSL_RETURN_IF_ERROR(store().TakeBack(unsent->payload, /*skipped=*/false));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::client
