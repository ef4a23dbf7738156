#include "server/ledger/kept_checkpoints.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"

namespace gradwire::server {
namespace {

using Kept = stored::v1::KeptCheckpoint;
using KeptList = google::protobuf::RepeatedPtrField<Kept>;

constexpr int kMostCheckpoints = 64;

// The log's checkpoint is the index, and its entries are numbered thus.
uint64_t WeightsEntry(uint64_t round) { return 2 * round + 1; }
uint64_t ResultsEntry(uint64_t round) { return 2 * round + 2; }

uint64_t BytesOf(const KeptList& list) {
  uint64_t bytes = 0;
  for (const Kept& kept : list) bytes += kept.bytes();
  return bytes;
}

// The one that leaves the smallest gap for its age, so that the spacing grows towards the past. The
// oldest goes last.
int LeastMissed(const KeptList& list, uint64_t newest) {
  int least = 0;
  double least_loss = INFINITY;
  for (int i = 1; i < list.size(); ++i) {
    const uint64_t next = i + 1 < list.size() ? list[i + 1].round() : newest;
    const double loss = static_cast<double>(next - list[i - 1].round()) /
                        static_cast<double>(newest - list[i - 1].round());
    if (loss >= least_loss) continue;
    least = i;
    least_loss = loss;
  }
  return least;
}

absl::Status ApplyResult(std::string_view payload, const Layout& layout, Weights& weights) {
  if (payload.empty()) return absl::OkStatus();  // A round that was skipped.
  ABSL_ASSIGN_OR_RETURN(const auto result, DecodePayload(payload, layout));
  weights.Apply(result);
  return absl::OkStatus();
}

}  // namespace

bool Contains(std::span<const v1::RoundRange> ranges, uint64_t round) {
  return std::ranges::any_of(ranges, [round](const v1::RoundRange& range) {
    return range.first() <= round && round <= range.last();
  });
}

std::string DescribeRounds(std::span<const v1::RoundRange> ranges) {
  return absl::StrJoin(ranges, ", ", [](std::string* out, const v1::RoundRange& range) {
    absl::StrAppend(out, range.first());
    if (range.last() > range.first()) absl::StrAppend(out, " to ", range.last());
  });
}

absl::Status KeptCheckpoints::Load() {
  return log_.ReadEntry(0, [&](Log::Parts parts) {
    const bool valid = parts.size() == 1 && index_.ParseFromString(parts[0]);
    return valid ? absl::OkStatus() : Damaged("the list of its earlier checkpoints is unreadable");
  });
}

absl::Status KeptCheckpoints::Commit(stored::v1::KeptCheckpoints index,
                                     std::span<const uint64_t> spent) {
  const std::string record = index.SerializeAsString();
  ABSL_RETURN_IF_ERROR(log_.Compact(std::array<std::string_view, 1>{record}, spent));
  index_ = std::move(index);
  return absl::OkStatus();
}

std::optional<uint64_t> KeptCheckpoints::BytesSinceNewest(uint64_t round) const {
  if (index_.checkpoints().empty()) return std::nullopt;
  uint64_t bytes = 0;
  for (uint64_t next = index_.checkpoints().rbegin()->round() + 1; next <= round; ++next) {
    const PublishedRound* result = ring_.Find(next);
    if (result == nullptr) return std::nullopt;
    bytes += ResultRing::Cost(*result);
  }
  return bytes;
}

// A checkpoint costs a pass over the weights, and is put off while the ring can stand in for it.
bool KeptCheckpoints::Due(uint64_t round) const {
  constexpr uint64_t kMostPutOff = 10;
  if (round % limits_.history_rounds != 0) return false;
  const std::optional<uint64_t> bytes = BytesSinceNewest(round);
  return !bytes || 2 * *bytes > ring_.max_bytes() ||
         round - index_.checkpoints().rbegin()->round() >= kMostPutOff * limits_.history_rounds;
}

bool KeptCheckpoints::DueBefore(uint64_t round, size_t result_bytes) const {
  if (ring_.bytes() + sizeof(PublishedRound) + result_bytes <= ring_.max_bytes()) return false;
  const std::optional<uint64_t> bytes = BytesSinceNewest(round);
  return bytes && *bytes + sizeof(PublishedRound) + result_bytes > ring_.max_bytes() &&
         round / limits_.history_rounds >
             index_.checkpoints().rbegin()->round() / limits_.history_rounds;
}

absl::Status KeptCheckpoints::Keep(uint64_t round, const Weights& weights) {
  const uint64_t most_bytes = MaxPayloadBytes(layout_);
  const uint64_t budget = limits_.HistoryBytes(most_bytes);
  if (most_bytes > budget) return absl::OkStatus();
  stored::v1::KeptCheckpoints index = index_;
  KeptList& list = *index.mutable_checkpoints();
  // A crash may have left entries that the index does not list.
  std::vector<uint64_t> spent = {WeightsEntry(round), ResultsEntry(round)};
  if (!list.empty() && list.rbegin()->round() == round) list.RemoveLast();
  const std::optional<uint64_t> bridged =
      list.size() == index_.checkpoints_size() ? BytesSinceNewest(round) : std::nullopt;
  if (bridged) {
    Kept& newest = *list.rbegin();
    newest.set_last_round(round);
    newest.set_bytes(newest.bytes() + *bridged);
    spent.push_back(ResultsEntry(newest.round()));
  }
  while (!list.empty() &&
         (BytesOf(list) + most_bytes > budget || list.size() >= kMostCheckpoints)) {
    const auto dropped = list.begin() + LeastMissed(list, round);
    spent.insert(spent.end(), {WeightsEntry(dropped->round()), ResultsEntry(dropped->round())});
    list.erase(dropped);
  }
  // The index names an entry only once that is stored.
  stored::v1::KeptCheckpoints thinned = index;
  std::vector<std::string_view> results;
  if (bridged && !list.empty() && list.rbegin()->last_round() == round) {
    for (uint64_t next = list.rbegin()->round() + 1; next <= round; ++next)
      results.push_back(*ring_.Find(next)->payload);
    *thinned.mutable_checkpoints()->rbegin() = *index_.checkpoints().rbegin();
  }
  ABSL_RETURN_IF_ERROR(Commit(std::move(thinned), spent));
  if (!results.empty())
    ABSL_RETURN_IF_ERROR(log_.Append(ResultsEntry(list.rbegin()->round()), results));
  const std::string payload = weights.Encode();
  ABSL_RETURN_IF_ERROR(log_.Append(WeightsEntry(round), std::array<std::string_view, 1>{payload}));
  Kept& added = *list.Add();
  added.set_round(round);
  added.set_last_round(round);
  added.set_bytes(payload.size());
  return Commit(std::move(index), {});
}

absl::Status KeptCheckpoints::Clear() {
  if (index_.checkpoints().empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(log_.Clear());
  index_.Clear();
  return absl::OkStatus();
}

absl::Status KeptCheckpoints::DropAfter(uint64_t round) {
  stored::v1::KeptCheckpoints index;
  std::vector<uint64_t> spent;
  for (Kept kept : index_.checkpoints()) {
    if (kept.round() > round) {
      spent.insert(spent.end(), {WeightsEntry(kept.round()), ResultsEntry(kept.round())});
      continue;
    }
    kept.set_last_round(std::min(kept.last_round(), round));
    *index.add_checkpoints() = std::move(kept);
  }
  return Commit(std::move(index), spent);
}

std::vector<v1::RoundRange> KeptCheckpoints::Rounds(uint64_t version) const {
  std::vector<v1::RoundRange> ranges;
  const auto add = [&](uint64_t first, uint64_t last) {
    if (ranges.empty() || first > ranges.back().last() + 1) ranges.emplace_back().set_first(first);
    ranges.back().set_last(last);
  };
  for (const Kept& kept : index_.checkpoints()) add(kept.round(), kept.last_round());
  const bool bridged =
      !ranges.empty() && ring_.Find(index_.checkpoints().rbegin()->round() + 1) != nullptr;
  add(bridged ? ranges.back().last() : version, version);
  return ranges;
}

absl::StatusOr<Weights> KeptCheckpoints::WeightsAt(uint64_t round, uint64_t version) {
  const std::vector<v1::RoundRange> ranges = Rounds(version);
  const KeptList& list = index_.checkpoints();
  const auto after = std::ranges::upper_bound(list, round, {}, &Kept::round);
  if (!Contains(ranges, round) || after == list.begin())
    return Refused("the server has not kept round ", round, "; it has ", DescribeRounds(ranges));
  const Kept& base = *std::prev(after);
  absl::StatusOr<Weights> weights =
      AsDamagedState(Damaged("the checkpoint of round ", base.round(), " is missing"));
  ABSL_RETURN_IF_ERROR(log_.ReadEntry(WeightsEntry(base.round()), [&](Log::Parts parts) {
    weights = Weights::Decode(layout_, parts.empty() ? "" : parts[0]);
    return weights.status();
  }));
  ABSL_RETURN_IF_ERROR(weights.status());
  uint64_t reached = base.round();
  if (round > base.last_round()) {
    for (; reached < round; ++reached)
      ABSL_RETURN_IF_ERROR(ApplyResult(*ring_.Find(reached + 1)->payload, layout_, *weights));
  } else if (round > reached) {
    ABSL_RETURN_IF_ERROR(
        log_.ReadEntry(ResultsEntry(base.round()), [&](Log::Parts parts) -> absl::Status {
          for (; reached < round && reached - base.round() < parts.size(); ++reached)
            ABSL_RETURN_IF_ERROR(ApplyResult(parts[reached - base.round()], layout_, *weights));
          return absl::OkStatus();
        }));
  }
  if (reached < round) return AsDamagedState(Damaged("round ", reached + 1, " is missing"));
  return weights;
}

}  // namespace gradwire::server
