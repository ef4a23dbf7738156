// How a coordinator comes by its first weights: whole before the first round, or as a promise that
// the ranks keep while rounds go on.
#include "absl/status/status_macros.h"
#include "server/exchange/coordinator.h"

namespace gradwire::server {

Coordinator::Stream* Coordinator::ChooseWeightsSource(absl::Time now) const {
  // A rank that has come back with other weights than it promised would otherwise wait for itself.
  if (ledger_->promised() && ledger_->version() == 0) {
    Stream* promiser = streams_by_rank_[promiser_];
    const bool changed = promiser != nullptr && promiser->fetch &&
                         promiser->fetch->has_promised_base_checksum() &&
                         !catch_up_.HasBase(*promiser->fetch);
    return changed ? promiser : nullptr;
  }
  if (!ledger_->needs_weights()) return nullptr;
  // A rank whose link has dropped in the middle of its upload is given a while to go on.
  for (const auto& [rank, since] : detached_) {
    if (uploads_.of(rank).received_bytes() > 0 && now - since < context_.membership.lease())
      return nullptr;
  }
  Stream* chosen = nullptr;
  for (Stream* stream : streams_by_rank_) {
    if (stream == nullptr || !stream->fetch) continue;
    if (uploads_.of(*stream->rank).received_bytes() > 0 &&
        policy_.ranks()[*stream->rank].presence != Presence::kSilent) {
      return stream;
    }
    if (chosen == nullptr && policy_.MayGiveFirstWeights(*stream->rank)) chosen = stream;
  }
  return chosen;
}

absl::Status Coordinator::FindWeightsSource(absl::Time now) {
  if (weights_source_ != nullptr &&
      policy_.ranks()[*weights_source_->rank].presence == Presence::kSilent) {
    Dismiss(*weights_source_, absl::UnavailableError("the worker's lease ran out"), now);
  }
  Stream* const source = weights_source_ == nullptr ? ChooseWeightsSource(now) : nullptr;
  if (source == nullptr) return absl::OkStatus();
  const v1::Fetch& fetch = *source->fetch;
  if (!fetch.has_promised_base_checksum() || !fetch.has_initial_checksum() || ledger_->sharded()) {
    AskForWeights(*source);
    return absl::OkStatus();
  }
  const bool replaces = !ledger_->needs_weights();
  ABSL_RETURN_IF_ERROR(ledger_->Promise(fetch.initial_checksum(), fetch.promised_base_checksum()));
  source->fetch->clear_promised_base_checksum();
  promiser_ = *source->rank;
  if (replaces) RebaseAll();
  return absl::OkStatus();
}

void Coordinator::AskForWeights(Stream& stream) {
  Reply reply;
  reply.message.head.mutable_send_weights();
  Send(stream, std::move(reply));
  weights_source_ = &stream;
}

absl::Status Coordinator::OnFirstWeights(Stream& stream, std::string_view payload) {
  // On shards, a replacement that has failed leaves no weights, but may leave pushes.
  const bool replaces = !ledger_->needs_weights() || ledger_->sharded();
  ABSL_RETURN_IF_ERROR(ledger_->SetFirstWeights(payload, *stream.rank));
  uploads_.Forget(*stream.rank);
  stream.fetch->set_replace_weights(false);
  weights_source_ = nullptr;
  if (replaces) RebaseAll();
  return absl::OkStatus();
}

void Coordinator::RebaseAll() {
  while (!aggregator_.pushes().empty()) {
    const uint32_t rank = aggregator_.pushes().begin()->first;
    WithdrawPush(rank);
    Rebase(*streams_by_rank_[rank]);
  }
}

bool Coordinator::StartsFromReplacedWeights(const v1::Push& push) const {
  return ledger_->spec().kind == ExchangeKind::kWeights && push.round() == 1 &&
         ledger_->BaseChecksum(0).value_or(push.base_checksum()) != push.base_checksum();
}

void Coordinator::Rebase(Stream& stream) {
  uploads_.Forget(*stream.rank);
  Reply reply;
  reply.message.head.mutable_rebase();
  Send(stream, std::move(reply));
}

absl::StatusOr<v1::SupplyResponse> Coordinator::Supply(const v1::SupplyRequest& request,
                                                       absl::Time now) {
  ABSL_RETURN_IF_ERROR(context_.membership.CheckHolder(request.rank(), request.incarnation()));
  ABSL_ASSIGN_OR_RETURN(v1::SupplyResponse response, ledger_->Supply(request));
  if (request.has_piece()) last_piece_time_ = now;
  return response;
}

// The workers leave after their last round, and the results that the ring holds are limited.
bool Coordinator::RoundAwaitsSupply() const {
  return ledger_->promised() && policy_.pushes() >= policy_.quorum() &&
         (ledger_->ring().full() || aggregator_.all_last());
}

}  // namespace gradwire::server
