#include "worker/client/publication/training_source.h"

#include <utility>

#include "common/base/random.h"
#include "common/compression/bit_counts.h"
#include "common/tensor/element_type.h"
#include "proto/convert.h"

namespace gradwire::client {
namespace {

experience::Array ArrayOf(const TensorSpec& tensor, TensorView weights) {
  auto* const data = const_cast<char*>(weights.bytes().data());
  return {ElementTypeOf(weights.dtype), tensor.shape, data, {std::shared_ptr<char[]>(), data}};
}

bool Moves(const CompressedTensor& step) {
  return step.replaces || (!step.absent() && Peak(step) != 0);
}

}  // namespace

TrainingSource::TrainingSource(Session& session, std::span<const ModelTensor> model,
                               const FollowerOptions& options, DownloadedVersion& downloaded)
    : session_(session),
      model_(model),
      options_(options),
      downloaded_(downloaded),
      incarnation_(RandomId()),
      connection_(session.endpoint(), *this, absl::Seconds(session.options().timeout_seconds),
                  session.lease()) {}

absl::StatusOr<bool> TrainingSource::Refresh(Deadline& deadline) {
  fetch_due_ = true;
  const absl::Status status = connection_.Run(deadline);
  if (deadline.timed_out())
    return absl::DeadlineExceededError("timed out" + connection_.ExplainTimeout());
  // The job has been restarted or deleted, and the follower waits for what comes next.
  if (absl::IsNotFound(status) || absl::IsAborted(status)) return false;
  ABSL_RETURN_IF_ERROR(status);
  return weights_.has_value();
}

std::optional<Whole<v1::RunRequest>> TrainingSource::NextRequest() {
  if (!fetch_due_ || std::exchange(awaiting_reply_, true)) return std::nullopt;
  Whole<v1::RunRequest> request;
  if (opened_) {
    fetch_due_ = false;
    v1::Fetch& fetch = *request.head.mutable_fetch();
    fetch.set_follows(true);
    fetch.set_version(weights_ ? version_ : 0);
    fetch.set_needs_snapshot(!weights_);
  } else {
    v1::Open& open = *request.head.mutable_open();
    open.set_job(session_.join().job());
    open.set_exchange(options_.name);
    open.set_observer(true);
    open.set_incarnation(incarnation_);
  }
  return request;
}

void TrainingSource::Disconnect() {
  fetch_due_ |= std::exchange(awaiting_reply_, false);
  opened_ = false;
  results_.clear();
}

void TrainingSource::Count(const ChunkCount& count) {
  session_.meter().CountMessage(count.direction, count.kind, count.bytes, count.framing_bytes);
}

absl::Status TrainingSource::Handle(Whole<v1::RunResponse> response, absl::Time /*now*/) {
  const CodecTimer timer(session_.meter());
  const v1::RunResponse& head = response.head;
  if (head.has_snapshot()) return TakeSnapshot(response);
  if (head.has_result()) {
    if (!response.bytes().empty()) results_.push_back(std::move(response.payload));
    return absl::OkStatus();
  }
  if (head.has_opened() && std::exchange(run_, head.opened().run()) != head.opened().run())
    DropWeights();
  ABSL_RETURN_IF_ERROR(head.has_opened() ? Adopt(head.opened().spec())
                                         : ApplyResults(head.current()));
  awaiting_reply_ = false;
  return absl::OkStatus();
}

absl::Status TrainingSource::Adopt(const v1::ExchangeSpec& given) {
  ABSL_ASSIGN_OR_RETURN(ExchangeSpec spec, FromProto(given));
  std::vector<ModelTensor> tensors;
  for (const TensorSpec& tensor : spec.layout) tensors.push_back({tensor.name, tensor.shape});
  const bool whole = options_.strict && spec.frozen.empty();
  ABSL_ASSIGN_OR_RETURN(
      auto places, MatchTensors(tensors, model_, whole ? Unsourced::kBuffers : Unsourced::kAny));
  ABSL_ASSIGN_OR_RETURN(auto frozen, MatchFrozen(spec.frozen, model_, places, options_.strict));
  if (places != places_ || !CheckSameLayout(spec_.layout, spec.layout).ok()) DropWeights();
  const absl::MutexLock lock(downloaded_.mutex);
  downloaded_.frozen = std::move(frozen);
  spec_ = std::move(spec);
  places_ = std::move(places);
  opened_ = true;
  return absl::OkStatus();
}

void TrainingSource::DropWeights() {
  if (weights_) downloaded_.Drop();
  weights_.reset();
}

absl::Status TrainingSource::TakeSnapshot(const Whole<v1::RunResponse>& response) {
  ABSL_ASSIGN_OR_RETURN(Weights weights, Weights::Decode(spec_.layout, response.bytes()));
  if (response.head.snapshot().checksum() != weights.Checksum())
    return Damaged("the weights were damaged on the way");
  const absl::MutexLock lock(downloaded_.mutex);
  std::vector<FollowedTensor> tensors;
  for (size_t i = 0; i < places_.size(); ++i) {
    const bool same = weights_ && !downloaded_.tensors[i].changed &&
                      weights_->tensor(i).bytes() == weights.tensor(i).bytes();
    tensors.push_back({places_[i].place, ArrayOf(spec_.layout[i], weights.tensor(i)), !same});
  }
  downloaded_.tensors = std::move(tensors);
  weights_ = std::move(weights);
  downloaded_.number = version_ = response.head.snapshot().version();
  checksum_ = response.head.snapshot().checksum();
  // That fetch also lets the server free the snapshot.
  fetch_due_ = true;
  return absl::OkStatus();
}

absl::Status TrainingSource::ApplyResults(const v1::Current& current) {
  std::vector<std::vector<CompressedTensor>> results;
  for (const SharedBytes& payload : std::exchange(results_, {})) {
    ABSL_ASSIGN_OR_RETURN(results.emplace_back(), DecodePayload(payload, spec_.layout));
    session_.meter().CountPayload(
        Direction::kDown,
        CountBits(results.back(), spec_.layout, spec_.recipe.downlink.method, payload->size()));
  }
  if (!current.has_checksum()) DropWeights();
  if (!weights_) return absl::OkStatus();
  const absl::MutexLock lock(downloaded_.mutex);
  for (const std::vector<CompressedTensor>& result : results) {
    weights_->Apply(result);
    for (size_t i = 0; i < result.size(); ++i) downloaded_.tensors[i].changed |= Moves(result[i]);
  }
  if (!results.empty()) checksum_ = weights_->Checksum();
  session_.meter().Update([&](Stats& stats) { stats.rounds += results.size(); });
  downloaded_.number = version_ = current.version();
  if (checksum_ == current.checksum()) return absl::OkStatus();
  // The job has started again from other weights.
  downloaded_.number.reset();
  downloaded_.tensors.clear();
  weights_.reset();
  fetch_due_ = true;
  return absl::OkStatus();
}

}  // namespace gradwire::client
