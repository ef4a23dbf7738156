#include "worker/app/data/portion.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <vector>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"

namespace gradwire::app {
namespace {

constexpr uint64_t kSplitBits = 3;  // Of a division, so that a refusal can name the flag.

absl::Status CheckDivideAlike(int rank, uint64_t division, int other_rank, uint64_t other) {
  if (division == other) return absl::OkStatus();
  const char* const flag = ((division ^ other) & kSplitBits) != 0  ? "--split"
                           : (division & kSplitBits) == kSplitBits ? "--split or --seed"
                                                                   : "--seed";
  return Refused("ranks ", std::min(rank, other_rank), " and ", std::max(rank, other_rank),
                 " hold the same examples but differ in ", flag,
                 ", so they would leave some out and repeat others; give them the same ", flag,
                 ", or --split none to each");
}

// Every rank checks them all, so that none waits for one that has been refused.
absl::Status CheckDivisions(const Census& census) {
  std::map<uint64_t, int> first_holders;
  for (const auto& [rank, site] : census.sites) {
    const int first = first_holders.try_emplace(site.examples, rank).first->second;
    ABSL_RETURN_IF_ERROR(
        CheckDivideAlike(rank, site.division, first, census.sites.at(first).division));
  }
  return absl::OkStatus();
}

uint64_t ShareOf(double examples, int holders) {
  return static_cast<uint64_t>(std::max(1.0, std::round(examples / holders)));
}

}  // namespace

uint64_t DivisionOf(Split split, uint64_t seed) {
  if (!split.has_equal_parts())
    return SeededRandom(seed + split.kind, std::bit_cast<uint64_t>(split.parameter)).Next() |
           kSplitBits;
  const uint64_t order = split.kind == Split::kNone ? 0 : SeededRandom(seed).Next();
  return (order & ~kSplitBits) | split.kind;
}

absl::StatusOr<Portion> PortionOf(const SiteData& own, Split split, int rank, int world_size,
                                  const std::optional<Census>& census) {
  const double examples = own.sums[0];
  if (!census) {
    return Portion{split, rank, world_size,
                   ShareOf(examples, split.kind == Split::kNone ? 1 : world_size),
                   1.0 / world_size};
  }
  if (census->sums.size() != own.sums.size()) {
    return Refused(
        "this worker's examples have another shape than those with which the run began; ",
        "give it the run's data and --model, or begin a new run with --resume no");
  }
  ABSL_RETURN_IF_ERROR(CheckDivisions(*census));
  std::vector<int> holders;
  for (const auto& [holder, site] : census->sites) {
    if (site.examples == own.examples) holders.push_back(holder);
  }
  const auto count = static_cast<int>(holders.size());
  const double pooled = std::max(examples, census->sums[0] + (holders.empty() ? examples : 0));
  Portion portion = {Split(), rank, 1, ShareOf(examples, std::max(1, count)), examples / pooled};
  const auto place = std::ranges::find(holders, rank);
  if (place == holders.end() || split.kind == Split::kNone) return portion;
  if (count > 1) {
    const int other = holders[place == holders.begin() ? 1 : 0];
    ABSL_RETURN_IF_ERROR(
        CheckDivideAlike(rank, own.division, other, census->sites.at(other).division));
  }
  portion.split = split;
  portion.part = static_cast<int>(place - holders.begin());
  portion.parts = count;
  return portion;
}

}  // namespace gradwire::app
