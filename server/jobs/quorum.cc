#include "server/jobs/quorum.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"

namespace gradwire::server {
namespace {

bool CanContribute(const RankState& rank) { return rank.pushed || WorthAwaiting(rank.presence); }

}  // namespace

RoundDecision DecideRound(std::span<const RankState> ranks, size_t quorum,
                          absl::Time straggler_deadline, absl::Time now) {
  std::vector<uint32_t> missing;
  std::vector<uint32_t> stragglers;
  size_t pushes = 0;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].pushed) {
      ++pushes;
    } else if (ranks[rank].sampled) {
      missing.push_back(rank);
      if (WorthAwaiting(ranks[rank].presence)) stragglers.push_back(rank);
    }
  }
  if (pushes < quorum) return {RoundReason::kTooFewPushes, missing};
  if (missing.empty()) return {RoundReason::kAllPushed, {}};
  if (stragglers.empty()) return {RoundReason::kRestAreGone, missing};
  if (now >= straggler_deadline) return {RoundReason::kDeadlinePassed, missing};
  return {RoundReason::kAwaitingStragglers, stragglers};
}

std::string_view ReasonName(RoundReason reason) {
  constexpr std::array<std::string_view, 5> kNames = {
      "too_few_pushes", "awaiting_stragglers", "all_pushed", "rest_are_gone", "deadline_passed"};
  return kNames.at(static_cast<size_t>(reason));
}

void SampleRanks(uint64_t round, size_t count, std::span<RankState> ranks) {
  auto have = static_cast<size_t>(std::ranges::count_if(
      ranks, [](const RankState& rank) { return rank.sampled && CanContribute(rank); }));
  if (have >= count) return;
  std::vector<uint32_t> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  SeededRandom(round, ranks.size()).Shuffle(std::span(order));
  // If too few can contribute, all the others are asked too, and named as awaited.
  const bool enough = static_cast<size_t>(std::ranges::count_if(ranks, CanContribute)) >= count;
  for (size_t i = 0; i < order.size() && have < count; ++i) {
    RankState& rank = ranks[order[i]];
    if (rank.sampled || rank.presence == Presence::kRemoved || (enough && !CanContribute(rank)))
      continue;
    rank.sampled = true;
    have += CanContribute(rank) ? 1 : 0;
  }
}

std::string_view PresenceName(Presence presence) {
  constexpr std::array kNames = {"live",       "not joined", "silent", "left",
                                 "not joined", "not joined", "removed"};
  return kNames.at(static_cast<size_t>(presence));
}

std::string DescribeRanks(std::span<const uint32_t> which, std::span<const RankState> ranks) {
  constexpr size_t kMostNamed = 16;
  std::string text;
  for (uint32_t rank : which.first(std::min(which.size(), kMostNamed))) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", "rank ", rank, " (",
                    PresenceName(ranks[rank].presence), ")");
  }
  if (which.size() > kMostNamed)
    absl::StrAppend(&text, " and ", which.size() - kMostNamed, " more");
  return text;
}

}  // namespace gradwire::server
