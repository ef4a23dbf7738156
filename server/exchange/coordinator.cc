#include "server/exchange/coordinator.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire::server {
namespace {

absl::Status AheadOfServer(uint64_t held, uint64_t version) {
  return Refused("the worker has seen round ", held, " but the server has finished only ", version);
}

// Within one framework such a worker has been refused already.
std::string NoticeOfOtherNames(const Layout& layout, const v1::ExchangeSpec& of_worker) {
  const absl::StatusOr<Layout> named = FromProto(of_worker.layout());
  if (!named.ok() || named->size() != layout.size()) return "";
  const absl::Status same = CheckSameNames(layout, *named);
  return same.ok()
             ? ""
             : absl::StrCat("this worker's tensors are matched with the job's by their places: ",
                            same.message());
}

}  // namespace

absl::Status Coordinator::ModelDiffers(uint32_t rank, std::string_view others, uint64_t round) {
  return Damaged("the weights of rank ", rank, " differ from those of ", others, " in round ",
                 round,
                 "; start all ranks from the same weights, or from checkpoints of the same run");
}

Coordinator::Coordinator(CoordinatorContext context, std::unique_ptr<Ledger> ledger)
    : context_(std::move(context)),
      ledger_(std::move(ledger)),
      policy_(context_.policy, context_.membership, context_.metrics),
      aggregator_(ledger_->spec(), context_.limits, context_.memory, context_.metrics),
      catch_up_(*ledger_, context_.memory),
      uploads_(context_.policy.world_size(),
               ledger_->sharded() ? kMaxManifestBytes : MaxPayloadBytes(ledger_->spec().layout),
               context_.limits, context_.memory),
      streams_by_rank_(context_.policy.world_size()) {
  const stored::v1::Roster roster = context_.membership.roster();
  for (const auto& [rank, mark] : ledger_->marks()) {
    if (!std::ranges::binary_search(roster.removed(), rank)) ShowGuardRecord(rank);
  }
}

void Coordinator::Refresh(absl::Time now) {
  policy_.Refresh(ledger_->version() + 1, now);
  streams_by_rank_.resize(policy_.ranks().size());
  uploads_.Grow(policy_.ranks().size());
  for (uint32_t rank = 0; rank < streams_by_rank_.size(); ++rank) {
    Stream* const stream = streams_by_rank_[rank];
    if (stream == nullptr || policy_.ranks()[rank].presence != Presence::kRemoved) continue;
    Dismiss(*stream, RankRemoved(rank), now);
  }
}

void Coordinator::ShowGuardRecord(uint32_t rank) const {
  if (!ledger_->spec().recipe.guarded() ||
      (context_.runs != nullptr && context_.runs->latest() != context_.run))
    return;
  context_.metrics.sites().SetGuardRecord(rank, context_.name, ledger_->MarkOf(rank).guard());
}

absl::Status Coordinator::Readmit(uint32_t rank) {
  ABSL_RETURN_IF_ERROR(ledger_->Readmit(rank));
  ShowGuardRecord(rank);
  return absl::OkStatus();
}

void Coordinator::Attach(const std::shared_ptr<Peer>& peer, const v1::Open& open, absl::Time now) {
  Stream stream = {.peer = peer,
                   .incarnation = open.incarnation(),
                   .fingerprint = open.fingerprint(),
                   .weights_norm = open.weights_norm(),
                   .partial = open.partial()};
  if (open.waiting_interval_seconds() > 0)
    stream.waiting_interval = absl::Seconds(open.waiting_interval_seconds());
  Reply reply;
  v1::Opened& opened = *reply.message.head.mutable_opened();
  opened.set_protocol(kProtocol);
  opened.set_run(context_.run);
  opened.set_version(ledger_->version());
  opened.set_rollbacks(ledger_->rollbacks());
  opened.set_abandoned_version(ledger_->abandoned_version());
  if (ledger_->sharded()) {
    *opened.mutable_shards() = ledger_->placement().servers();
    opened.set_placement(ledger_->placement().number());
    opened.set_generation(context_.generation);
  }
  if (open.observer()) {
    *opened.mutable_spec() = ToProto(ledger_->spec());
  } else {
    const uint32_t rank = open.rank();
    absl::Status holds = context_.membership.CheckHolder(rank, open.incarnation());
    if (holds.ok() && context_.runs != nullptr)
      holds = context_.runs->NoteOpened(context_.run, rank, open.incarnation());
    if (!holds.ok()) return peer->Fail(holds);
    if (rank >= policy_.ranks().size() || policy_.ranks()[rank].presence == Presence::kRemoved ||
        policy_.ranks()[rank].presence == Presence::kInvited)
      Refresh(now);
    // The old stream may be broken without our knowing. If it is not, its worker opened the
    // exchange twice, or this Open is an earlier try that was long on its way.
    if (Stream* old = streams_by_rank_[rank]) {
      const bool given_up = old->incarnation == open.incarnation() && open.attempt() < old->attempt;
      if (given_up)
        return peer->Fail(absl::UnavailableError("a later stream has replaced this one"));
      absl::Status cause = context_.membership.CheckHolder(rank, old->incarnation);
      cause.Update(absl::AbortedError(
          "this rank has opened the exchange again; two optimizers need different names"));
      Dismiss(*old, cause, now);
    }
    stream.rank = rank;
    stream.attempt = open.attempt();
    detached_.erase(rank);
    opened.set_counted_round(ledger_->MarkOf(rank).round());
    opened.set_counted_sequence(ledger_->MarkOf(rank).sequence());
    opened.set_base_checksum(ledger_->BaseChecksum(ledger_->version()).value_or(0));
    if (ledger_->spec().kind == ExchangeKind::kWeights && ledger_->version() > 0) {
      opened.set_initial_checksum(ledger_->initial_checksum());
    }
    opened.set_lacks_weights(ledger_->needs_weights() || ledger_->promised());
    if (const auto& results = ledger_->ring().rounds(); !results.empty())
      opened.set_oldest_result(results.front().result.round());
    opened.set_finished(ledger_->finished());
    opened.set_notice(NoticeOfOtherNames(ledger_->spec().layout, open.spec()));
    if (uploads_.of(rank).received_bytes() > 0)
      *opened.mutable_partial() = uploads_.of(rank).partial();
  }
  Stream& added = streams_[peer.get()] = std::move(stream);
  if (added.rank) streams_by_rank_[*added.rank] = &added;
  peer->Send(std::move(reply));
}

void Coordinator::WithdrawPush(uint32_t rank) {
  if (aggregator_.Remove(rank)) policy_.WithdrawPush(rank);
}

void Coordinator::Detach(const Peer* peer, absl::Time now) {
  const auto found = streams_.find(peer);
  if (found == streams_.end()) return;
  const Stream& stream = found->second;
  if (stream.rank) {
    streams_by_rank_[*stream.rank] = nullptr;
    WithdrawPush(*stream.rank);
    uploads_.Interrupt(*stream.rank);
    detached_[*stream.rank] = now;
  }
  ready_streams_ -= stream.ready ? 1 : 0;
  if (weights_source_ == &stream) weights_source_ = nullptr;
  streams_.erase(found);
}

void Coordinator::Dismiss(Stream& stream, const absl::Status& status, absl::Time now) {
  stream.peer->Fail(status);
  Detach(stream.peer.get(), now);
}

void Coordinator::FailAll(const absl::Status& status) {
  while (!streams_.empty()) Dismiss(streams_.begin()->second, status, absl::InfinitePast());
}

bool Coordinator::has_observers() const {
  return std::ranges::any_of(streams_, [](const auto& stream) { return !stream.second.rank; });
}

void Coordinator::Send(Stream& stream, Reply reply) {
  if (!reply.message.bytes().empty()) {
    reply.message.head.set_digest(reply.digest);
    ResumeFrom(stream.partial, reply.message);
  }
  stream.peer->Send(std::move(reply));
}

absl::Status Coordinator::Handle(const Peer* peer, v1::RunRequest chunk, absl::Time now) {
  const auto found = streams_.find(peer);
  if (found == streams_.end()) return absl::OkStatus();
  Stream& stream = found->second;
  const std::optional<uint32_t> rank = stream.rank;
  const bool continues = rank && uploads_.of(*rank).in_progress();
  const v1::RunRequest& head = continues ? uploads_.of(*rank).head() : chunk;
  const bool of_push = head.has_push();
  const bool of_round = of_push || head.has_ready();
  if (!continues) {
    stream.told_time = now;
    stream.told_version = ledger_->version();
  }
  absl::Status status = Receive(stream, std::move(chunk), now);
  if (absl::IsInternal(status)) return status;
  if (!status.ok()) {
    if (of_push) context_.metrics.CountRefusedPush();
    Dismiss(stream, status, now);
    if (rank) uploads_.Forget(*rank);
  } else if (rank && uploads_.of(*rank).in_progress()) {
    return absl::OkStatus();
  }
  // A push that cannot close the round should not cost a look at every rank.
  const bool decides = policy_.pushes() + ready_streams_ >= policy_.quorum() ||
                       (ready_streams_ > 0 && aggregator_.asked_to_skip());
  return of_round && !decides ? absl::OkStatus() : Poll(now);
}

absl::Status Coordinator::Receive(Stream& stream, v1::RunRequest chunk, absl::Time now) {
  if (!stream.rank) {
    if (stream.fetch || !chunk.has_fetch())
      return Invalid("an observer can only fetch, once at a time");
    stream.fetched_time = now;
    return OnFetch(stream, chunk.fetch());
  }
  const uint32_t rank = *stream.rank;
  ABSL_RETURN_IF_ERROR(context_.membership.CheckHolder(rank, stream.incarnation));
  context_.membership.Hear(rank, stream.incarnation, now);
  if (uploads_.of(rank).in_progress()) {
    context_.membership.NoteTransfer(rank, now);
  } else if (chunk.has_first_weights()) {
    if (&stream != weights_source_) return Invalid("the server did not ask for weights");
  } else if (HasPush(stream) || stream.fetch || stream.ready) {
    return Invalid("the last request has not been answered yet");
  }
  ABSL_ASSIGN_OR_RETURN(std::optional<Whole<v1::RunRequest>> whole,
                        uploads_.Add(rank, std::move(chunk)));
  if (!whole) return absl::OkStatus();
  if (whole->head.has_first_weights()) return OnFirstWeights(stream, whole->bytes());
  if (whole->head.has_push()) return OnPush(stream, *std::move(whole), now);
  if (whole->head.has_fetch()) return OnFetch(stream, whole->head.fetch());
  if (whole->head.has_ready()) return OnReady(stream, whole->head.ready());
  return Invalid("the stream is open already");
}

absl::Status Coordinator::CheckBase(uint32_t rank, const v1::Push& push) const {
  if (push.base_version() >= push.round())
    return Invalid("a push's base must come before its round");
  const std::optional<uint32_t> known = ledger_->BaseChecksum(push.base_version());
  if (push.has_base_checksum() && known && *known != push.base_checksum()) {
    return Damaged("rank ", rank,
                   ledger_->spec().kind == ExchangeKind::kWeights
                       ? "'s weights differ from the server's after round "
                       : " has applied other results than the server's up to round ",
                   push.base_version());
  }
  const PublishedRound* finished = catch_up_.Find(push.round());
  if (finished != nullptr && push.has_model_checksum() &&
      finished->model_checksum.value_or(push.model_checksum()) != push.model_checksum()) {
    return ModelDiffers(rank, "the other ranks", push.round());
  }
  return absl::OkStatus();
}

absl::Status Coordinator::OnPush(Stream& stream, Whole<v1::RunRequest> request, absl::Time now) {
  const uint32_t rank = *stream.rank;
  v1::Push head = request.head.push();
  std::optional<v1::Manifest> manifest;
  if (ledger_->sharded() && !head.inquiry() && !head.has_skip_reason()) {
    ABSL_ASSIGN_OR_RETURN(manifest,
                          ParseManifest(request.bytes(), ledger_->placement().servers_size()));
    head.set_digest(manifest->whole_digest());
  }
  const uint64_t version = ledger_->version();
  if (head.round() == 0) return Invalid("rounds count from 1");
  if (ledger_->needs_weights()) return Refused("the exchange has no weights yet");
  if (head.round() - 1 > version) return AheadOfServer(head.round() - 1, version);
  if (head.inquiry() && head.round() > version) return AheadOfServer(head.round(), version);
  if (ledger_->spec().kind == ExchangeKind::kWeights && !head.has_base_checksum())
    return Invalid("a push must name its base");
  if (StartsFromReplacedWeights(head)) {
    Rebase(stream);
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(CheckBase(rank, head));
  if (!head.inquiry()) {
    ABSL_ASSIGN_OR_RETURN(DecodedPush push, manifest
                                                ? aggregator_.Decode(head, *std::move(manifest))
                                                : aggregator_.Decode(std::move(request)));
    if (head.round() > version) {
      if (context_.runs != nullptr)
        ABSL_RETURN_IF_ERROR(context_.runs->NotePush(context_.run, rank, stream.incarnation,
                                                     stream.fingerprint, head.idle()));
      push.incarnation = stream.incarnation;
      push.weights_norm = stream.weights_norm;
      push.arrived = now;
      ABSL_RETURN_IF_ERROR(aggregator_.Add(rank, std::move(push)));
      policy_.AddPush(rank, now);
      catch_up_.Release(stream.reader());
      return absl::OkStatus();
    }
  }
  // A rank that repeats its rounds after a restart is on its way to the open one.
  if (head.inquiry()) context_.membership.NoteTransfer(rank, now);
  ABSL_RETURN_IF_ERROR(ledger_->ReachShards());
  AnswerPush(stream, head);
  return absl::OkStatus();
}

absl::Status Coordinator::OnFetch(Stream& stream, const v1::Fetch& fetch) {
  if (ledger_->spec().kind != ExchangeKind::kWeights)
    return Refused("a reduce exchange holds no weights");
  if (!stream.rank && fetch.has_kept_round()) return SendKeptRound(stream, fetch.kept_round());
  const bool follows = !stream.rank && fetch.follows();
  if (!stream.rank && !follows && ledger_->needs_weights())
    return Refused("the exchange has no weights yet");
  if (!follows && fetch.version() > ledger_->version())
    return AheadOfServer(fetch.version(), ledger_->version());
  ABSL_RETURN_IF_ERROR(ledger_->ReachShards());
  stream.fetch = fetch;
  return absl::OkStatus();
}

absl::Status Coordinator::SendKeptRound(Stream& stream, uint64_t round) {
  const absl::StatusOr<WeightsSnapshot> snapshot = ledger_->SnapshotAt(round);
  // A damaged checkpoint is no reason to stop the rounds.
  if (absl::IsInternal(snapshot.status())) return Damaged(snapshot.status().message());
  ABSL_RETURN_IF_ERROR(snapshot.status());
  for (Reply& reply : SnapshotReplies(*snapshot, /*catch_up=*/false))
    Send(stream, std::move(reply));
  return absl::OkStatus();
}

absl::Status Coordinator::OnReady(Stream& stream, const v1::Ready& ready) {
  if (ready.round() > ledger_->version() + 1)
    return AheadOfServer(ready.round() - 1, ledger_->version());
  if (ready.round() > ledger_->version()) {
    stream.ready = true;
    ++ready_streams_;
  } else {
    Reply reply;
    reply.message.head.mutable_proceed();
    Send(stream, std::move(reply));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::server
