#include "server/exchange/objective.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>
#include <vector>

#include "common/round/correction.h"

namespace gradwire::server {
namespace {

struct WeightedHead {
  const v1::Push* head;
  double share;
};

// It is 0 if no push that counts has one.
float LeastRate(std::span<const WeightedHead> pushes) {
  float least = INFINITY;
  for (const auto& [head, share] : pushes) {
    if (share > 0 && head->rate() > 0) least = std::min(least, head->rate());
  }
  return std::isfinite(least) ? least : 0;
}

// Empty unless each has sent the same number of usable factors.
std::string MeanOfMoments(std::span<const WeightedHead> pushes) {
  const size_t bytes = pushes[0].head->moments().size();
  if (bytes == 0 || bytes > kMaxMomentBytes) return "";
  std::vector<float> mean;
  double total = 0;
  for (const auto& [head, share] : pushes) {
    const std::vector<float> factors = DecodeMoments(head->moments());
    if (head->moments().size() != bytes || factors.empty()) return "";
    if (share == 0) continue;
    mean.resize(factors.size());
    total += share;
    for (size_t k = 0; k < mean.size(); ++k)
      mean[k] += static_cast<float>(share / total) * (factors[k] - mean[k]);
  }
  return EncodeMoments(mean);
}

}  // namespace

Objective::Objective(const std::map<uint32_t, stored::v1::Mark>& marks, std::set<uint32_t> dropped)
    : dropped_(std::move(dropped)) {
  for (const auto& [rank, mark] : marks) Note(mark);
}

void Objective::Note(const stored::v1::Mark& mark) {
  if (mark.trained_round() == 0 || mark.guard().set_aside() || dropped_.contains(mark.rank())) {
    sites_.erase(mark.rank());
    return;
  }
  sites_[mark.rank()] = {
      mark.trained_round(), mark.weight(),
      mark.has_disagreement() ? std::optional(mark.disagreement()) : std::nullopt};
}

std::optional<uint32_t> Objective::disagreement() const {
  std::optional<uint32_t> highest;
  for (const auto& [rank, site] : sites_) highest = std::max(highest, site.disagreement);
  return highest;
}

bool Objective::disagrees() const { return disagreement() > kAlikePercent; }

std::map<uint32_t, double> Objective::Shares() const {
  double total = 0;
  for (const auto& [rank, site] : sites_) total += static_cast<double>(site.weight);
  std::map<uint32_t, double> shares;
  for (const auto& [rank, site] : sites_) {
    shares.emplace_hint(shares.end(), rank,
                        total > 0 ? static_cast<double>(site.weight) / total
                                  : 1 / static_cast<double>(sites_.size()));
  }
  return shares;
}

void Objective::Conclude(const std::map<uint32_t, DecodedPush>& pushes, bool samples_ranks,
                         RoundInput& round) {
  for (const stored::v1::Mark& mark : round.marks) Note(mark);
  const auto measures = [](const auto& push) {
    const v1::Push& head = push.second.head;
    return head.pace().follows_link() && !head.has_disagreement();
  };
  if (round.automatic && round.automatic->damping == Damping::kUsual) {
    if (pushes.size() > 1 && std::ranges::all_of(pushes, measures))
      round.automatic->damping = Damping::kMeasuring;
    if (disagrees()) round.automatic->damping = Damping::kNone;
  }
  if (!disagrees()) return;
  const uint64_t number = round.marks[0].round();
  v1::Balance& balance = *round.result.mutable_balance();
  balance.set_disagreement(disagreement().value_or(0));
  if (round.automatic) {
    balance.set_steps(static_cast<uint32_t>(round.automatic->steps));
    balance.set_outer_rate(round.automatic->factors.rate);
  }
  double absent_share = 0;
  std::vector<WeightedHead> training;
  for (const auto& [rank, share] : Shares()) {
    const uint64_t trained_round = sites_.at(rank).trained_round;
    const auto push = pushes.find(rank);
    if (trained_round == number) {
      training.push_back({&push->second.head, share});
    } else if (push == pushes.end() || (push->second.head.last() && !round.result.last())) {
      // Those that finish together with the rest go on together with them, or retire.
      absent_share += share * HoldOfAbsent(trained_round, number);
    }
  }
  // Where rounds sample their ranks, most are absent on purpose, and those take turns.
  if (samples_ranks) return;
  balance.set_absent_share(static_cast<float>(absent_share));
  balance.set_least_rate(LeastRate(training));
  std::erase_if(training, [](WeightedHead push) { return push.head->last(); });
  if (training.size() < 2) return;
  balance.set_wants_moments(
      std::ranges::all_of(training, [](WeightedHead push) { return push.head->offers_moments(); }));
  balance.set_moments(MeanOfMoments(training));
}

}  // namespace gradwire::server
