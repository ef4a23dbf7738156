// A participant's saved state. Its parts: the record, the published weights, the payload of an
// unfinished push, and then the uplink's state.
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

std::string Participant::SaveState() const {
  stored::v1::Worker worker;
  *worker.mutable_spec() = open_.spec();
  // Weights that the server has not confirmed belong to no job yet.
  const bool confirmed = standing_ == Standing::kInStep || standing_ == Standing::kRestored;
  worker.set_generation(confirmed ? open_.generation() : 0);
  worker.set_rank(open_.rank());
  worker.set_version(version_);
  worker.set_earlier_rounds(earlier_rounds_);
  worker.set_pushed_round(pushed_round_);
  if (pending_) *worker.mutable_pending() = pending_->head;
  const std::string record = worker.SerializeAsString();
  const std::string weights = weights_ ? weights_->Encode() : "";
  std::vector<std::string_view> parts = {record, weights, ""};
  if (pending_) parts[2] = *pending_->payload;
  for (std::string_view part : uplink_.state().Parts()) parts.push_back(part);
  return WriteArchive(kWorkerStateFormat, parts);
}

absl::Status Participant::LoadState(std::string_view bytes, OtherJob other_job) {
  ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kWorkerStateFormat, bytes));
  stored::v1::Worker worker;
  if (parts.size() < 3 || !worker.ParseFromString(parts[0])) {
    return Damaged("the worker state is unreadable");
  }
  ABSL_ASSIGN_OR_RETURN(const ExchangeSpec saved, FromProto(worker.spec()));
  if (const absl::Status same = CheckSameSpec(saved, spec_); !same.ok()) {
    return Refused("this worker does not match its saved state: ", same.message());
  }
  const bool same_job = worker.generation() == open_.generation();
  if (!same_job && worker.generation() != 0 && other_job == OtherJob::kRefuse) {
    return Refused("the state was saved in a run of job ", Quote(open_.job()),
                   " that the server does not have: it came back without its state, or the job was "
                   "deleted or restarted");
  }
  std::optional<Weights> weights;
  if (holds_weights() && (same_job || !parts[1].empty())) {
    ABSL_ASSIGN_OR_RETURN(weights, Weights::Decode(spec_.layout, parts[1]));
  }
  // Another rank's residual is that rank's to send, and would otherwise be counted twice.
  const bool own = worker.rank() == open_.rank();
  CompressorState state(spec_.layout, spec_.recipe.uplink);
  if (own) ABSL_RETURN_IF_ERROR(state.Restore(std::span(parts).subspan(3)));
  const bool pending = own && worker.has_pending();
  std::vector<CompressedTensor> unfinished;
  if (pending && !worker.pending().has_skip_reason()) {
    ABSL_ASSIGN_OR_RETURN(unfinished, DecodePayload(parts[2], spec_.layout));
  }

  uplink_.state() = std::move(state);
  weights_ = std::move(weights);
  version_ = same_job ? worker.version() : 0;
  pushed_round_ = same_job ? worker.pushed_round() : 0;
  earlier_rounds_ = worker.earlier_rounds() + (same_job ? 0 : worker.version());
  standing_ = same_job              ? Standing::kRestored
              : earlier_rounds_ > 0 ? Standing::kCarriedOver
                                    : Standing::kNew;
  diverged_ = absl::OkStatus();
  pending_.reset();
  fetch_until_.reset();
  Disconnect();
  undo_.reset();
  if (pending && same_job) return Hold(worker.pending(), Share(std::string(parts[2])));
  uplink_.TakeBack(unfinished);
  return absl::OkStatus();
}

}  // namespace gradwire::client
