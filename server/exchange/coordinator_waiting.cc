// What a coordinator tells those who wait: who holds them up, and whether anything is moving.
#include <array>

#include "common/base/units.h"
#include "server/exchange/coordinator.h"

namespace gradwire::server {

Coordinator::Awaited Coordinator::WhoIsAwaited(bool by_ready, absl::Time now) const {
  Awaited awaited;
  if (weights_source_ != nullptr || ledger_->needs_weights()) {
    awaited.ranks = {weights_source_ != nullptr ? *weights_source_->rank : 0};
    awaited.text = "the first weights from ";
  } else if (has_peers()) {
    awaited.ranks = policy_.Decide(now).missing;
    std::erase_if(awaited.ranks, [&](uint32_t rank) {
      return by_ready && streams_by_rank_[rank] != nullptr && streams_by_rank_[rank]->ready;
    });
  }
  awaited.activity = context_.membership.ActivityOf(awaited.ranks, now);
  awaited.waits_elsewhere = context_.membership.WaitsOutside(context_.name, awaited.ranks, now);
  awaited.text += DescribeRanks(awaited.ranks, policy_.ranks());
  const auto uploading = std::ranges::find_if(
      awaited.ranks, [&](uint32_t rank) { return uploads_.of(rank).in_progress(); });
  if (uploading != awaited.ranks.end()) {
    const IncomingTransfer<v1::RunRequest>& upload = uploads_.of(*uploading);
    absl::StrAppend(&awaited.text, "; rank ", *uploading, " has sent ",
                    FormatBytes(upload.received_bytes()), " of ",
                    FormatBytes(upload.total_bytes()));
  } else if (awaited.activity.busy) {
    awaited.text += awaited.ranks.size() == 1 ? ", which is busy" : ", of which one is busy";
  } else if (now - awaited.activity.last_transfer < absl::Seconds(2)) {
    awaited.text += "; a transfer is under way";
  }
  return awaited;
}

std::string Coordinator::DescribeSupply(absl::Time now) const {
  const bool stalled = now - last_piece_time_ > context_.membership.lease();
  return absl::StrCat(
      "the first weights, of which the server has ", ledger_->promised().value().percent(), "%",
      stalled ? "; if no rank still holds them, start again under another job name" : "");
}

void Coordinator::TellWaiting(absl::Time now) {
  std::array<std::optional<Awaited>, 2> known;  // By whether a Ready waits.
  for (auto& [peer, stream] : streams_) {
    if (now - stream.told_time < stream.waiting_interval ||
        stream.waiting_interval == absl::InfiniteDuration())
      continue;
    Reply reply;
    v1::Waiting& waiting = *reply.message.head.mutable_waiting();
    if (stream.rank && uploads_.of(*stream.rank).in_progress()) {
      waiting.set_received_bytes(uploads_.of(*stream.rank).received_bytes());
    } else if (&stream != weights_source_ && (stream.fetch || stream.ready || HasPush(stream))) {
      std::optional<Awaited>& awaited = known[stream.ready ? 1 : 0];
      if (!awaited) awaited = WhoIsAwaited(stream.ready, now);
      const bool awaits_turn = stream.fetch && stream.fetch->await_turn_until() > 0;
      const bool awaits_memory =
          stream.fetch && !awaits_turn && !ledger_->needs_weights() && weights_source_ == nullptr;
      waiting.set_awaited(awaits_memory ? "memory for a snapshot, which other downloads hold"
                                        : awaited->text);
      waiting.set_progress(awaited->activity.busy ||
                           awaited->activity.last_transfer >= stream.told_time ||
                           (awaits_turn && ledger_->version() != stream.told_version));
      waiting.set_stalemate(awaited->waits_elsewhere);
      if (AwaitsBuffers(stream, now)) {
        waiting.set_awaited("a round that brings the model's buffers up to date");
        waiting.set_progress(true);
      } else if (ledger_->promised() && (awaits_memory || RoundAwaitsSupply())) {
        waiting.set_awaited(DescribeSupply(now));
        waiting.set_progress(last_piece_time_ >= stream.told_time);
      }
    } else {
      continue;
    }
    stream.told_time = now;
    stream.told_version = ledger_->version();
    stream.peer->Send(std::move(reply));
  }
}

void Coordinator::Describe(absl::Time now, v1::ExchangeInfo& info) const {
  const Awaited awaited = WhoIsAwaited(/*by_ready=*/ready_streams_ > 0, now);
  info.set_version(ledger_->version());
  info.set_rollbacks(ledger_->rollbacks());
  const std::vector<v1::RoundRange> kept = ledger_->KeptRounds();
  info.mutable_kept_rounds()->Assign(kept.begin(), kept.end());
  info.mutable_awaited_ranks()->Assign(awaited.ranks.begin(), awaited.ranks.end());
  info.set_waiting(policy_.pushes() + ready_streams_ > 0 ||
                   (ledger_->needs_weights() && has_peers()));
  info.set_awaited(RoundAwaitsSupply() ? DescribeSupply(now) : awaited.text);
}

}  // namespace gradwire::server
