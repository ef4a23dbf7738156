#include "common/timesteps/held_rank.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "common/base/errors.h"

namespace gradwire {
namespace {

struct HeldRanks {
  std::mutex mutex;
  std::vector<const HeldRank*> all;
};

// Never destroyed, since a group may outlive main.
HeldRanks& RanksOfProcess() {
  static auto* const ranks = new HeldRanks;
  return *ranks;
}

}  // namespace

HeldRank::HeldRank(RankInWorld place, std::function<bool()> is_open)
    : place_(place), is_open_(std::move(is_open)) {
  const std::scoped_lock lock(RanksOfProcess().mutex);
  RanksOfProcess().all.push_back(this);
}

HeldRank::~HeldRank() {
  const std::scoped_lock lock(RanksOfProcess().mutex);
  std::erase(RanksOfProcess().all, this);
}

absl::StatusOr<std::optional<RankInWorld>> HeldRank::Find() {
  const std::scoped_lock lock(RanksOfProcess().mutex);
  std::vector<const HeldRank*> open = RanksOfProcess().all;
  std::erase_if(open, [](const HeldRank* held) { return !held->is_open_(); });
  if (open.empty()) return std::nullopt;
  const auto claim = [](const HeldRank* held) {
    return std::pair(held->thread_ == std::this_thread::get_id(), held->place_.world_size);
  };
  const HeldRank* const best = std::ranges::max(open, {}, claim);
  for (const HeldRank* other : open) {
    if (claim(other) != claim(best) || other->place_ == best->place_) continue;
    return Invalid("this process holds both rank ", best->place_.rank, " and rank ",
                   other->place_.rank, "; give the sampler its group, or its rank and world_size");
  }
  return best->place_;
}

}  // namespace gradwire
