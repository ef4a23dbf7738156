#include "server/exchange/coordinator.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/archive.h"
#include "common/base/clock.h"
#include "common/base/errors.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire::server {
namespace {

absl::Status CheckDigest(std::string_view payload, uint32_t digest) {
  if (Crc32c(payload) == digest) return absl::OkStatus();
  return Damaged("bad payload: it does not match its digest");
}

absl::Status CheckMagnitudes(std::span<const CompressedTensor> tensors, const Layout& layout) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const double peak = Peak(tensors[i]); peak > kMaxPushMagnitude) {
      return Damaged("bad payload: tensor ", Quote(layout[i].name), ": a value of magnitude ", peak,
                     " is over the limit of ", kMaxPushMagnitude);
    }
  }
  return absl::OkStatus();
}

// The other workers show this text to their users.
absl::Status CheckSkipReason(std::string_view reason) {
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (reason.size() <= kMaxSkipReasonBytes && std::ranges::all_of(reason, printable)) {
    return absl::OkStatus();
  }
  return Invalid("a skip reason takes up to ", kMaxSkipReasonBytes, " printable ASCII characters");
}

absl::Status AheadOfServer(uint64_t held, uint64_t version) {
  return Refused("the worker has seen round ", held, " but the server has finished only ", version);
}

Reply ResultReply(const PublishedRound& round) {
  Reply reply = {{{}, round.payload}, round.counts};
  *reply.message.head.mutable_result() = round.result;
  return reply;
}

}  // namespace

Coordinator::Coordinator(CoordinatorContext context, std::unique_ptr<Ledger> ledger)
    : context_(context),
      ledger_(std::move(ledger)),
      quorum_(Quorum(context.policy)),
      links_by_rank_(context.policy.world_size()),
      ranks_(context.policy.world_size()) {
  StartRound();
}

void Coordinator::Attach(const std::shared_ptr<Peer>& peer, const v1::Open& open) {
  Reply reply;
  v1::Opened& opened = *reply.message.head.mutable_opened();
  opened.set_version(ledger_->version());
  if (open.observer()) {
    links_[peer.get()] = {peer, std::nullopt};
    *opened.mutable_spec() = ToProto(ledger_->spec());
  } else {
    const absl::Status holds = context_.membership.CheckHolder(open.rank(), open.incarnation());
    if (!holds.ok()) return peer->Fail(holds);
    // The old stream may be broken without our knowing. If it is not, its worker opened it twice.
    if (const Link* old = links_by_rank_[open.rank()]) {
      old->peer->Fail(absl::AbortedError("this rank has opened the exchange again"));
      Detach(old->peer.get());
    }
    links_by_rank_[open.rank()] = &(links_[peer.get()] = {peer, open.rank(), open.incarnation()});
    opened.set_counted_round(ledger_->MarkOf(open.rank()).round());
  }
  peer->Send(std::move(reply));
}

void Coordinator::Detach(const Peer* peer) {
  const auto found = links_.find(peer);
  if (found == links_.end()) return;
  const Link& link = found->second;
  if (link.rank) {
    links_by_rank_[*link.rank] = nullptr;
    ranks_[*link.rank].pushed = false;
  }
  if (link.push && --pushes_ < quorum_) straggler_deadline_ = absl::InfiniteFuture();
  if (weights_source_ == peer) weights_source_ = nullptr;
  links_.erase(found);
}

void Coordinator::FailAll(const absl::Status& status) {
  while (!links_.empty()) {
    links_.begin()->second.peer->Fail(status);
    Detach(links_.begin()->first);
  }
}

absl::Status Coordinator::Handle(const Peer* peer, Request request, absl::Time now) {
  const auto found = links_.find(peer);
  if (found == links_.end()) return absl::OkStatus();
  const bool is_push = request.message.head.has_push();
  absl::Status status = Dispatch(found->second, std::move(request), now);
  if (absl::IsInternal(status)) return status;
  if (!status.ok()) {
    if (is_push) context_.metrics.CountRefusedPush();
    found->second.peer->Fail(status);
    Detach(peer);
  }
  // A push that cannot close the round should not cost a look at every rank.
  return is_push && pushes_ < quorum_ ? absl::OkStatus() : Poll(now);
}

absl::Status Coordinator::Dispatch(Link& link, Request request, absl::Time now) {
  const v1::RunRequest& head = request.message.head;
  if (link.rank) {
    ABSL_RETURN_IF_ERROR(context_.membership.CheckHolder(*link.rank, link.incarnation));
  }
  if (head.has_first_weights()) return OnFirstWeights(link, request.message);
  if (link.push || link.fetch) return Invalid("the last request has not been answered yet");
  if (head.has_push()) return OnPush(link, std::move(request), now);
  if (head.has_fetch()) return OnFetch(link, head.fetch());
  return Invalid("the stream is open already");
}

absl::StatusOr<Coordinator::HeldPush> Coordinator::DecodePush(Request request) {
  const ExchangeSpec& spec = ledger_->spec();
  const absl::Time start = SteadyNow();
  HeldPush push;
  push.head = std::move(*request.message.head.mutable_push());
  push.payload_memory = std::move(request.memory);
  ABSL_RETURN_IF_ERROR(CheckDigest(request.message.bytes(), push.head.digest()));
  if (push.head.has_skip_reason()) {
    ABSL_RETURN_IF_ERROR(CheckSkipReason(push.head.skip_reason()));
    return push;
  }
  if (spec.layout.empty() == push.head.layout().empty()) {
    return Invalid("a push has a layout exactly when its exchange has none");
  }
  ABSL_ASSIGN_OR_RETURN(push.layout, FromProto(push.head.layout()));
  ABSL_RETURN_IF_ERROR(context_.limits.Check(push.layout));
  const Layout& layout = spec.layout.empty() ? push.layout : spec.layout;
  ABSL_ASSIGN_OR_RETURN(push.tensors, DecodePayload(request.message.payload, layout));
  if (!spec.stateless()) ABSL_RETURN_IF_ERROR(CheckMagnitudes(push.tensors, layout));
  uint64_t decoded_bytes = 0;
  for (const CompressedTensor& tensor : push.tensors) decoded_bytes += HeapBytes(tensor);
  ABSL_ASSIGN_OR_RETURN(push.decoded_memory, context_.memory.Reserve(decoded_bytes));
  context_.metrics.CountPayload(
      Direction::kUp,
      CountBits(push.tensors, layout, spec.recipe.uplink.method, request.message.bytes().size()));
  context_.metrics.ObserveCodec(CodecStage::kDecode, SecondsSince(start));
  return push;
}

absl::Status Coordinator::OnPush(Link& link, Request request, absl::Time now) {
  const uint64_t round = request.message.head.push().round();
  if (!link.rank) return Invalid("an observer cannot push");
  if (round == 0) return Invalid("rounds count from 1");
  if (ledger_->needs_weights()) return Refused("the exchange has no weights yet");
  if (round - 1 > ledger_->version()) return AheadOfServer(round - 1, ledger_->version());
  ABSL_ASSIGN_OR_RETURN(HeldPush push, DecodePush(std::move(request)));
  if (round <= ledger_->version()) {
    AnswerPush(link, push.head);
    return absl::OkStatus();
  }
  if (!push.layout.empty() && (pushes_ == 0 || !working_memory_)) {
    working_memory_.reset();
    ABSL_ASSIGN_OR_RETURN(working_memory_,
                          context_.memory.Reserve(Ledger::WorkingBytes(push.layout)));
  }
  link.push = std::move(push);
  // A worker may have been sampled by a server that has since restarted.
  ranks_[*link.rank].pushed = ranks_[*link.rank].sampled = true;
  if (++pushes_ == 1) first_push_time_ = last_push_.time = now;
  last_push_ = {*link.rank, now, now - last_push_.time};
  if (pushes_ == quorum_) {
    straggler_deadline_ = now + absl::Seconds(context_.policy.straggler_seconds());
  }
  return absl::OkStatus();
}

absl::Status Coordinator::OnFetch(Link& link, const v1::Fetch& fetch) {
  if (ledger_->spec().kind != ExchangeKind::kWeights) {
    return Refused("a reduce exchange holds no weights");
  }
  if (!link.rank && ledger_->needs_weights()) return Refused("the exchange has no weights yet");
  if (fetch.version() > ledger_->version()) {
    return AheadOfServer(fetch.version(), ledger_->version());
  }
  link.fetch = fetch;
  return absl::OkStatus();
}

absl::Status Coordinator::OnFirstWeights(Link& link, const Whole<v1::RunRequest>& message) {
  if (link.peer.get() != weights_source_) return Invalid("the server did not ask for weights");
  ABSL_RETURN_IF_ERROR(CheckDigest(message.bytes(), message.head.first_weights().digest()));
  if (ledger_->version() == 0) ABSL_RETURN_IF_ERROR(ledger_->SetFirstWeights(message.bytes()));
  if (link.fetch) link.fetch->set_replace_weights(false);
  weights_source_ = nullptr;
  return absl::OkStatus();
}

void Coordinator::Refresh(absl::Time now) {
  const std::vector<Presence> presences = context_.membership.Presences(now);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) ranks_[rank].presence = presences[rank];
  if (context_.policy.participation() < 1) {
    SampleRanks(ledger_->version() + 1, SampledWorkers(context_.policy), ranks_);
  }
}

absl::Status Coordinator::Poll(absl::Time now) {
  Refresh(now);
  if (ledger_->needs_weights()) {
    FindWeightsSource();
    return absl::OkStatus();
  }
  const RoundDecision decision = DecideRound(ranks_, quorum_, straggler_deadline_, now);
  if (decision.closes()) {
    CountStragglers(decision, now);
    ABSL_RETURN_IF_ERROR(CloseRound(decision.reason, now));
    Refresh(now);
  }
  for (auto& [peer, link] : links_) {
    if (link.fetch) AnswerFetch(link);
  }
  return absl::OkStatus();
}

// Rank 0 gives the first weights if it can, so that they do not depend on who started first.
void Coordinator::FindWeightsSource() {
  if (weights_source_ != nullptr) {
    if (ranks_[links_.at(weights_source_).rank.value()].presence != Presence::kSilent) return;
    links_.at(weights_source_).peer->Fail(absl::UnavailableError("the worker's lease ran out"));
    Detach(weights_source_);
  }
  const bool awaits_rank_0 = quorum_ == ranks_.size() || WorthAwaiting(ranks_[0].presence);
  for (size_t rank = 0; rank < (awaits_rank_0 ? 1 : ranks_.size()); ++rank) {
    const Link* link = links_by_rank_[rank];
    if (link == nullptr || !link->fetch || ranks_[rank].presence == Presence::kSilent) continue;
    return AskForWeights(*link);
  }
}

void Coordinator::AskForWeights(const Link& link) {
  Reply reply;
  reply.message.head.mutable_send_weights();
  link.peer->Send(std::move(reply));
  weights_source_ = link.peer.get();
}

std::optional<std::string> Coordinator::SkipReason() const {
  const Layout* first_layout = nullptr;
  size_t first_rank = 0;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const Link* link = links_by_rank_[rank];
    if (link == nullptr || !link->push) continue;
    const HeldPush& push = *link->push;
    if (push.head.has_skip_reason()) {
      return absl::StrCat("rank ", rank, " asked to skip it: ", push.head.skip_reason());
    }
    if (first_layout == nullptr) {
      first_layout = &push.layout;
      first_rank = rank;
    } else if (const absl::Status same = CheckSameLayout(*first_layout, push.layout); !same.ok()) {
      return absl::StrCat("rank ", rank, " disagrees with rank ", first_rank, ": ", same.message());
    }
  }
  return std::nullopt;
}

void Coordinator::CountStragglers(const RoundDecision& decision, absl::Time now) {
  context_.metrics.CountStraggler(last_push_.rank, last_push_.gap);
  for (uint32_t rank : decision.missing) {
    if (WorthAwaiting(ranks_[rank].presence)) {
      context_.metrics.CountStraggler(rank, now - last_push_.time);
    }
  }
}

absl::Status Coordinator::CloseRound(RoundReason reason, absl::Time now) {
  const absl::Time start = SteadyNow();
  std::vector<CountedPush> pushes;
  const Layout* layout = &ledger_->spec().layout;
  for (uint32_t rank = 0; rank < ranks_.size(); ++rank) {
    const Link* link = links_by_rank_[rank];
    if (link == nullptr || !link->push) continue;
    const HeldPush& push = *link->push;
    pushes.push_back({rank, push.head.digest(), {push.tensors, push.head.examples()}});
    if (layout->empty()) layout = &push.layout;
  }
  const std::optional<std::string> skip_reason = SkipReason();
  ABSL_RETURN_IF_ERROR(skip_reason ? ledger_->Skip(*skip_reason)
                                   : ledger_->Publish(pushes, *layout));
  context_.metrics.CountRound(ReasonName(reason),
                              absl::ToDoubleSeconds(now - first_push_time_) + SecondsSince(start));
  for (Link* link : links_by_rank_) {
    if (link == nullptr || !link->push) continue;
    AnswerPush(*link, link->push->head);
    link->push.reset();
  }
  StartRound();
  return absl::OkStatus();
}

void Coordinator::StartRound() {
  for (RankState& rank : ranks_) {
    rank.sampled = context_.policy.participation() == 1;
    rank.pushed = false;
  }
  pushes_ = 0;
  straggler_deadline_ = absl::InfiniteFuture();
  working_memory_.reset();
}

// A worker pushes a round only once it knows the fate of its last push, so one mark a rank is
// enough to recognise a push that was counted and is now sent again.
void Coordinator::AnswerPush(const Link& link, const v1::Push& push) {
  const PublishedRound* round = ledger_->ring().Find(push.round());
  Reply reply = round != nullptr ? ResultReply(*round) : Reply();
  v1::Result& result = *reply.message.head.mutable_result();
  const stored::v1::Mark mark = ledger_->MarkOf(link.rank.value());
  result.set_round(push.round());
  result.set_counted(mark.round() == push.round() && mark.digest() == push.digest());
  result.set_newer_rounds(ledger_->version() - push.round());
  result.set_expired(round == nullptr);
  if (!result.counted() && !result.has_skip_reason()) context_.metrics.CountLatePush();
  link.peer->Send(std::move(reply));
}

void Coordinator::AnswerFetch(Link& link) {
  const uint64_t version = ledger_->version();
  const v1::Fetch& fetch = link.fetch.value();
  if (link.rank && !ranks_[*link.rank].sampled && version < fetch.await_turn_until()) return;

  const bool has_base = link.rank && (!fetch.has_initial_checksum() ||
                                      fetch.initial_checksum() == ledger_->initial_checksum());
  if (link.peer.get() == weights_source_) return;
  if (link.rank && !has_base && version == 0 && fetch.replace_weights()) {
    if (weights_source_ == nullptr) AskForWeights(link);
    return;
  }
  // The ring holds no more bytes than a snapshot takes, so it is the cheaper whenever it reaches.
  if (has_base && (fetch.version() == version || ledger_->ring().Find(fetch.version() + 1))) {
    for (uint64_t round = fetch.version() + 1; round <= version; ++round) {
      Reply reply = ResultReply(*ledger_->ring().Find(round));
      reply.catch_up = true;
      link.peer->Send(std::move(reply));
    }
  } else {
    Reply reply = {.message = {{}, ledger_->Snapshot()}, .catch_up = link.rank && version > 0};
    if (!reply.message.payload) return;  // A later Poll tries again.
    reply.message.head.mutable_snapshot()->set_version(version);
    link.peer->Send(std::move(reply));
  }
  Reply reply;
  reply.message.head.mutable_current()->set_version(version);
  reply.message.head.mutable_current()->set_checksum(ledger_->Checksum());
  link.peer->Send(std::move(reply));
  link.fetch.reset();
}

void Coordinator::Describe(absl::Time now, v1::ExchangeInfo& info) const {
  info.set_version(ledger_->version());
  std::vector<uint32_t> awaited;
  std::string what;
  if (ledger_->needs_weights()) {
    awaited = {weights_source_ != nullptr ? links_.at(weights_source_).rank.value() : 0};
    what = "the first weights from ";
  } else if (has_peers()) {
    awaited = DecideRound(ranks_, quorum_, straggler_deadline_, now).missing;
  }
  info.mutable_awaited_ranks()->Assign(awaited.begin(), awaited.end());
  info.set_waiting(pushes_ > 0 || (ledger_->needs_weights() && has_peers()));
  info.set_awaited(what + DescribeRanks(awaited, ranks_));
}

}  // namespace gradwire::server
