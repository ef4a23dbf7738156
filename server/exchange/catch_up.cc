#include "server/exchange/catch_up.h"

#include <algorithm>
#include <utility>

namespace gradwire::server {
namespace {

Reply CurrentReply(uint64_t version, std::optional<uint32_t> checksum) {
  Reply reply;
  reply.message.head.mutable_current()->set_version(version);
  if (checksum) reply.message.head.mutable_current()->set_checksum(*checksum);
  return reply;
}

}  // namespace

std::vector<Reply> SnapshotReplies(const WeightsSnapshot& snapshot, bool catch_up) {
  Reply reply = {
      .message = {{}, snapshot.payload}, .digest = snapshot.digest, .catch_up = catch_up};
  reply.message.head.mutable_snapshot()->set_version(snapshot.version);
  reply.message.head.mutable_snapshot()->set_checksum(snapshot.checksum);
  return {std::move(reply), CurrentReply(snapshot.version, snapshot.checksum)};
}

bool CatchUp::HasBase(const v1::Fetch& fetch) const {
  return !fetch.needs_snapshot() &&
         (!fetch.has_initial_checksum() || fetch.initial_checksum() == ledger_.initial_checksum());
}

const PublishedRound* CatchUp::Find(uint64_t round) const {
  if (const PublishedRound* recent = ledger_.ring().Find(round)) return recent;
  if (backlog_.empty()) return nullptr;
  const uint64_t place = round - backlog_.front().round.result.round();
  return place < backlog_.size() ? &backlog_[place].round : nullptr;
}

absl::StatusOr<std::optional<WeightsSnapshot>> CatchUp::SnapshotFor(Reader reader,
                                                                    const v1::Partial& partial) {
  if (const auto pin = pins_.find(reader); pin != pins_.end()) {
    std::optional<WeightsSnapshot>& kept = pin->second.snapshot;
    if (kept && partial.bytes() > 0 && kept->digest == partial.digest()) return kept;
    Release(reader);
  }
  if (auto snapshot = ledger_.Snapshot(); !snapshot.ok() || *snapshot) return snapshot;
  // Those that only wait for a reader who may never come back give way.
  for (auto& [other, pin] : pins_) {
    if (pin.snapshot && pin.snapshot->payload.use_count() == 1) pin.snapshot.reset();
  }
  return ledger_.Snapshot();
}

absl::StatusOr<std::vector<Reply>> CatchUp::Answer(Reader reader, const v1::Fetch& fetch,
                                                   const v1::Partial& partial, absl::Time now) {
  const uint64_t version = ledger_.version();
  std::vector<Reply> replies;
  const bool follows = reader.observer && fetch.follows();
  if (fetch.release() || (follows && !ledger_.Checksum())) {
    Release(reader);
  } else if ((follows || !reader.observer) && HasBase(fetch) &&
             (fetch.version() == version || Find(fetch.version() + 1))) {
    for (uint64_t round = fetch.version() + 1; round <= version; ++round) {
      replies.emplace_back(ResultReply(*Find(round))).catch_up = !follows;
    }
    if (const auto pin = pins_.find(reader); pin != pins_.end()) {
      pin->second.snapshot.reset();
      if (pin->second.version) pin->second.version = fetch.version();
      Trim();
    }
  } else {
    ABSL_ASSIGN_OR_RETURN(const std::optional<WeightsSnapshot> snapshot,
                          SnapshotFor(reader, partial));
    if (!snapshot) return replies;
    const auto results_from = reader.observer ? std::nullopt : std::optional(snapshot->version);
    pins_.try_emplace(reader, Pin{snapshot, results_from, now});
    return SnapshotReplies(*snapshot, !reader.observer && snapshot->version > 0);
  }
  replies.push_back(CurrentReply(version, ledger_.Checksum()));
  return replies;
}

// While a snapshot travels on a link that can carry the rounds, their results come to less than the
// snapshot. A reader that is twice as far behind cannot catch up by them.
void CatchUp::KeepLatest() {
  if (ledger_.sharded())
    return;  // A manifest is of no use once the shards have dropped its slices.
  if (std::ranges::none_of(pins_, [](const auto& pin) { return pin.second.version.has_value(); }))
    return;
  const PublishedRound& latest = ledger_.ring().rounds().back();
  auto memory = memory_.Reserve(ResultRing::Cost(latest));
  backlog_bytes_ += ResultRing::Cost(latest);
  const uint64_t most_bytes =
      memory.ok() ? 2 * (MaxPayloadBytes(ledger_.spec().layout) + sizeof(latest)) : 0;
  backlog_.push_back({latest, std::move(memory).value_or(nullptr)});
  while (backlog_bytes_ > most_bytes) {
    const uint64_t oldest = backlog_.front().round.result.round();
    for (auto& [reader, pin] : pins_) {
      if (pin.version && *pin.version < oldest) pin.version.reset();
    }
    Trim();
  }
}

void CatchUp::Trim() {
  uint64_t needed_after = UINT64_MAX;
  for (const auto& [reader, pin] : pins_)
    needed_after = std::min(needed_after, pin.version.value_or(UINT64_MAX));
  for (; !backlog_.empty() && backlog_.front().round.result.round() <= needed_after;
       backlog_.pop_front()) {
    backlog_bytes_ -= ResultRing::Cost(backlog_.front().round);
  }
}

void CatchUp::Release(Reader reader) {
  if (pins_.erase(reader) > 0) Trim();
}

void CatchUp::Touch(Reader reader, absl::Time now) {
  if (const auto pin = pins_.find(reader); pin != pins_.end()) pin->second.last_used = now;
}

void CatchUp::Expire(absl::Time now) {
  const auto expired = [now](const auto& pin) {
    return now - pin.second.last_used > kTransferRetention;
  };
  if (std::erase_if(pins_, expired) > 0) Trim();
}

}  // namespace gradwire::server
