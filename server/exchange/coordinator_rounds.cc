// How a coordinator closes a round, and answers the requests that have waited for it.
#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "server/exchange/coordinator.h"

namespace gradwire::server {

absl::Status Coordinator::Poll(absl::Time now) {
  Refresh(now);
  ABSL_RETURN_IF_ERROR(FindWeightsSource(now));
  // No round closes on first weights that are about to be replaced.
  if (!ledger_->needs_weights() && weights_source_ == nullptr && !RoundAwaitsSupply())
    ABSL_RETURN_IF_ERROR(CloseRoundIfDue(now));
  const bool skip = aggregator_.asked_to_skip();
  if (skip || policy_.pushes() + ready_streams_ >= policy_.quorum()) AnswerReady(skip);
  for (auto& [peer, stream] : streams_) {
    if (stream.fetch && !ledger_->needs_weights()) AnswerFetch(stream, now);
    catch_up_.Touch(stream.reader(), now);
  }
  catch_up_.Expire(now);
  std::erase_if(detached_, [&](const auto& detached) {
    const bool expired = now - detached.second > kTransferRetention;
    if (expired) uploads_.Forget(detached.first);
    return expired;
  });
  TellWaiting(now);
  return absl::OkStatus();
}

// After kUnavailable they come back by themselves, and what they have staged need not travel again.
void Coordinator::DismissPushes(const absl::Status& status, absl::Time now) {
  while (!aggregator_.pushes().empty())
    Dismiss(*streams_by_rank_[aggregator_.pushes().begin()->first], status, now);
}

// Leaves only the pushes of which every shard has its slice.
absl::Status Coordinator::ScreenPushes(absl::Time now) {
  const std::map<uint32_t, v1::Manifest> manifests = aggregator_.Manifests();
  ABSL_ASSIGN_OR_RETURN(const auto screened, ledger_->shards()->Screen(manifests));
  for (const auto& [rank, manifest] : manifests) {
    if (const auto push = screened.find(rank); push != screened.end()) {
      aggregator_.SetMeasures(rank, NormsFrom(push->second.squared_norms), push->second.sketch);
    } else {
      Dismiss(*streams_by_rank_[rank],
              absl::UnavailableError("a shard has lost its slice of the push"), now);
    }
  }
  return absl::OkStatus();
}

absl::Status Coordinator::CloseRoundIfDue(absl::Time now) {
  if (!policy_.Decide(now).closes()) return absl::OkStatus();
  const uint64_t round = ledger_->version() + 1;
  for (const auto& [rank, other] : aggregator_.Dissenters()) {
    Dismiss(*streams_by_rank_[rank], ModelDiffers(rank, absl::StrCat("rank ", other), round), now);
  }
  if (const absl::Status agreed = aggregator_.CheckCounting(); !agreed.ok()) {
    DismissPushes(agreed, now);
    return absl::OkStatus();
  }
  const absl::Time start = context_.clock();
  absl::Status status = ledger_->sharded() ? ScreenPushes(now) : absl::OkStatus();
  const RoundDecision decision = policy_.Decide(now);
  if (!decision.closes()) return absl::OkStatus();
  const std::optional<std::string> skip_reason = aggregator_.SkipReason();
  if (status.ok() && skip_reason) {
    status = ledger_->Skip(*skip_reason);
  } else if (status.ok()) {
    pace_.NoteRound(aggregator_.pushes());
    RoundInput input =
        aggregator_.Combine(ledger_->marks(), ledger_->last_result(), pace_.disagree());
    input.result.set_wants_buffers(std::ranges::any_of(
        streams_, [&](const auto& stream) { return AwaitsBuffers(stream.second, now); }));
    status = ledger_->Publish(std::move(input));
  }
  if (!status.ok() && ledger_->sharded() && !absl::IsInternal(status)) {
    DismissPushes(status, now);
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(status);
  policy_.CountRound(decision, now, absl::ToDoubleSeconds(context_.clock() - start));
  catch_up_.KeepLatest();
  last_round_time_ = now;
  if (context_.runs != nullptr) {
    std::vector<uint32_t> finished;
    for (const auto& [rank, push] : aggregator_.pushes()) {
      if (ledger_->finished()) finished.push_back(rank);
    }
    context_.runs->NoteRound(context_.run, round, finished);
  }
  for (const auto& [rank, push] : aggregator_.pushes()) {
    context_.metrics.sites().NotePush(rank);
    if (ledger_->spec().recipe.guarded() && !skip_reason) {
      context_.metrics.CountGuardedPush(rank, ledger_->MarkOf(rank).guard().clipped());
      ShowGuardRecord(rank);
    }
    AnswerPush(*streams_by_rank_[rank], push.head, now - push.arrived + (context_.clock() - start));
  }
  AnswerReady(skip_reason.has_value());
  // What the ranks without a stream had sent is of no use now.
  for (const auto& [rank, since] : std::exchange(detached_, {})) uploads_.Forget(rank);
  aggregator_.Clear();
  policy_.StartRound();
  Refresh(now);
  return absl::OkStatus();
}

// A worker makes a push only once it knows the fate of its last, so one mark a rank is enough to
// recognise a push that was counted and is now named again.
void Coordinator::AnswerPush(Stream& stream, const v1::Push& push, absl::Duration held) {
  uploads_.Forget(*stream.rank);
  const PublishedRound* round = catch_up_.Find(push.round());
  Reply reply = round != nullptr ? ResultReply(*round) : Reply();
  v1::Result& result = *reply.message.head.mutable_result();
  const stored::v1::Mark mark = ledger_->MarkOf(*stream.rank);
  const bool same_sequence =
      mark.sequence() == push.sequence() || mark.sequence() == 0 || push.sequence() == 0;
  result.set_round(push.round());
  result.set_counted(same_sequence && mark.round() == push.round() &&
                     mark.digest() == push.digest());
  result.set_newer_rounds(ledger_->version() - push.round());
  result.set_expired(round == nullptr);
  result.set_clipped(result.counted() && mark.guard().clipped());
  result.set_set_aside(result.counted() && mark.guard().set_aside());
  pace_.Advise(*stream.rank, result);
  if (push.timed()) result.set_held_seconds(static_cast<float>(absl::ToDoubleSeconds(held)));
  const bool repeated = push.inquiry() && mark.round() >= push.round();
  if (!result.counted() && !result.has_skip_reason() && !repeated)
    context_.metrics.CountLatePush(*stream.rank);
  Send(stream, std::move(reply));
}

// It gives up when the workers have made no round for a lease.
bool Coordinator::AwaitsBuffers(const Stream& stream, absl::Time now) const {
  const bool exports = !stream.rank && stream.fetch && !stream.fetch->follows() &&
                       !stream.fetch->release() && stream.partial.bytes() == 0;
  return exports && ledger_->last_result().rounds_without_buffers() > 0 &&
         std::ranges::any_of(
             policy_.ranks(),
             [](const RankState& rank) { return rank.presence == Presence::kLive; }) &&
         now - std::max(stream.fetched_time, last_round_time_) < context_.membership.lease();
}

void Coordinator::AnswerFetch(Stream& stream, absl::Time now) {
  const v1::Fetch& fetch = *stream.fetch;
  if (&stream == weights_source_ || AwaitsBuffers(stream, now)) return;
  if (stream.rank) {
    if (!policy_.ranks()[*stream.rank].sampled && ledger_->version() < fetch.await_turn_until())
      return;
    if (fetch.replace_weights() && ledger_->version() == 0 && !catch_up_.HasBase(fetch)) {
      if (weights_source_ == nullptr) AskForWeights(stream);
      return;
    }
    uploads_.Forget(*stream.rank);
  }
  std::vector<Reply> replies = catch_up_.Answer(stream.reader(), fetch, stream.partial, now);
  if (replies.empty() && ledger_->trouble_with_shards().ok()) return;  // A later Poll tries again.
  if (replies.empty()) stream.peer->Fail(ledger_->trouble_with_shards());
  for (Reply& reply : replies) {
    if (!stream.rank && reply.message.head.has_snapshot())
      reply.message.head.mutable_snapshot()->set_rounds_without_buffers(
          ledger_->last_result().rounds_without_buffers());
    Send(stream, std::move(reply));
  }
  stream.fetch.reset();
}

void Coordinator::AnswerReady(bool skip) {
  if (std::exchange(ready_streams_, 0) == 0) return;
  for (auto& [peer, stream] : streams_) {
    if (!std::exchange(stream.ready, false)) continue;
    Reply reply;
    reply.message.head.mutable_proceed()->set_skip(skip);
    Send(stream, std::move(reply));
  }
}

}  // namespace gradwire::server
