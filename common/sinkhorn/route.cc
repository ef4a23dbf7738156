#include "common/sinkhorn/route.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/compression/selection.h"
#include "common/sinkhorn/rank_rows.h"

namespace gradwire::sinkhorn {
namespace {

// An expert that is asked too often prefers the tokens that would lose most by going elsewhere.
// They are sorted into this many tiers, so that only counts travel. Tier 0 would lose over 4 in
// the log plan, and each later one half as much.
constexpr size_t kTiers = 8;

size_t TierOf(double loss) {
  size_t tier = 0;
  while (tier + 1 < kTiers && !(loss > 4.0 / (1 << tier))) ++tier;
  return tier;
}

// One problem's assignment, as one rank works on it.
//
// Tokens ask their best experts that still have room, until none can ask. A token may then still
// lack an expert while the only ones with room are those that it has. Trades mend that.
class Assignment {
 public:
  Assignment(TensorView logits, std::span<const double> scalings, uint64_t capacity,
             std::span<int64_t> slots, Share& mine, Collective& group)
      : experts_(scalings.size()),
        k_(mine.terms.k),
        tokens_(slots.size() / k_),
        scores_(logits.size),
        capacity_(capacity),
        room_(experts_, capacity),
        slots_(slots),
        mine_(mine),
        group_(group) {
    std::ranges::fill(slots_, kDropped);
    Convert(logits, MutableView(scores_));
    for (size_t j = 0; j < experts_; ++j) {
      // Rounded, so that the order of the ranks' sums cannot break ties between experts.
      const double term = std::round(scalings[j] * 0x1p24) * 0x1p-24;
      for (size_t i = j; i < scores_.size(); i += experts_) {
        scores_[i] = scores_[i] < -kMaxLogit ? -INFINITY : scores_[i] - term;
      }
    }
  }

  absl::Status Run(uint64_t all_tokens) {
    const uint64_t wanted = all_tokens * k_;
    for (uint64_t before = 1; placed_ < wanted && std::exchange(before, placed_) != placed_;) {
      ABSL_RETURN_IF_ERROR(Ask());
    }
    for (size_t spare = 0; spare < experts_; ++spare) {
      for (uint64_t before = placed_ + 1;
           placed_ < wanted && room_[spare] > 0 && std::exchange(before, placed_) != placed_;) {
        ABSL_RETURN_IF_ERROR(Trade(spare));
      }
    }
    for (size_t token = 0; token < tokens_; ++token) {
      std::ranges::sort(SlotsOf(token), std::less(), [&](int64_t expert) {
        return std::pair(expert == kDropped ? INFINITY : -Score(token, expert), expert);
      });
    }
    return absl::OkStatus();
  }

  double LoadImbalance() const {
    const uint64_t heaviest = capacity_ - std::ranges::min(room_);
    return placed_ > 0 ? static_cast<double>(heaviest * experts_) / static_cast<double>(placed_)
                       : 0;
  }

 private:
  std::span<int64_t> SlotsOf(size_t token) const { return slots_.subspan(token * k_, k_); }
  double Score(size_t token, size_t expert) const { return scores_[token * experts_ + expert]; }
  // Null if the token has no such slot.
  int64_t* SlotWith(size_t token, int64_t expert) const {
    const std::span slots = SlotsOf(token);
    const auto found = std::ranges::find(slots, expert);
    return found != slots.end() ? &*found : nullptr;
  }
  bool CouldTake(size_t token, size_t expert) const {
    return Score(token, expert) > -INFINITY && !SlotWith(token, static_cast<int64_t>(expert));
  }

  absl::StatusOr<std::vector<double>> Step(Combination combination, size_t experts,
                                           std::vector<double> values) {
    ++mine_.terms.step;
    mine_.terms.combination = combination;
    mine_.terms.experts = static_cast<uint32_t>(experts);
    mine_.values = std::move(values);
    ABSL_ASSIGN_OR_RETURN(Share all, group_.Combine(mine_));
    return std::move(all.values);
  }

  absl::Status Ask() {
    struct Request {
      size_t token;
      size_t expert;
      size_t tier;
    };
    std::vector<Request> requests;
    std::vector<double> counts(room_.begin(), room_.end());
    counts.resize(experts_ * (1 + kTiers));
    std::vector<std::pair<double, size_t>> open;
    for (size_t token = 0; token < tokens_; ++token) {
      const auto lacking = static_cast<size_t>(std::ranges::count(SlotsOf(token), kDropped));
      open.clear();
      for (size_t j = 0; lacking > 0 && j < experts_; ++j) {
        if (room_[j] > 0 && CouldTake(token, j)) open.emplace_back(-Score(token, j), j);
      }
      const size_t asked = std::min(lacking, open.size());
      std::ranges::partial_sort(open, open.begin() + std::min(asked + 1, open.size()));
      for (size_t i = 0; i < asked; ++i) {
        const size_t tier = asked < open.size() ? TierOf(open[asked].first - open[i].first) : 0;
        requests.push_back({token, open[i].second, tier});
        counts[experts_ + open[i].second * kTiers + tier] += 1;
      }
    }
    ABSL_ASSIGN_OR_RETURN(auto result, Step(Combination::kAllot, experts_, std::move(counts)));
    Allotment allotment(std::move(result), group_.rank());
    for (const auto& [token, expert, tier] : requests) {
      if (allotment.Take(expert, tier)) *SlotWith(token, kDropped) = static_cast<int64_t>(expert);
    }
    for (size_t j = 0; j < experts_; ++j) {
      room_[j] -= allotment.granted(j);
      placed_ += allotment.granted(j);
    }
    return absl::OkStatus();
  }

  // Some tokens move from a full expert to `spare`, and as many that lack a slot take their places.
  // Without a mask such a pair always exists: a token without `spare` has all its k experts, or it
  // would have asked for it, so one of those is new to a token that has fewer.
  absl::Status Trade(size_t spare) {
    const auto takes = [&](size_t token, size_t full) {
      return SlotWith(token, kDropped) && CouldTake(token, full);
    };
    const auto gives = [&](size_t token, size_t full) {
      return SlotWith(token, static_cast<int64_t>(full)) && CouldTake(token, spare);
    };
    std::vector<double> counts(2 * experts_);
    for (size_t token = 0; token < tokens_; ++token) {
      for (size_t j = 0; j < experts_; ++j) {
        counts[2 * j] += takes(token, j) ? 1 : 0;
        counts[2 * j + 1] += gives(token, j) ? 1 : 0;
      }
    }
    ABSL_ASSIGN_OR_RETURN(const auto totals, Step(Combination::kSum, experts_, counts));
    const auto pairs = [&](size_t j) { return std::min(totals[2 * j], totals[2 * j + 1]); };
    size_t full = 0;
    for (size_t j = 1; j < experts_; ++j) full = pairs(j) > pairs(full) ? j : full;
    const double moves = std::min(pairs(full), static_cast<double>(room_[spare]));
    if (moves == 0) return absl::OkStatus();

    ABSL_ASSIGN_OR_RETURN(
        auto result,
        Step(Combination::kAllot, 2, {moves, moves, counts[2 * full], counts[2 * full + 1]}));
    Allotment allotment(std::move(result), group_.rank());
    for (size_t token = 0; token < tokens_; ++token) {
      if (takes(token, full)) {
        if (allotment.Take(0, 0)) *SlotWith(token, kDropped) = static_cast<int64_t>(full);
      } else if (gives(token, full) && allotment.Take(1, 0)) {
        *SlotWith(token, static_cast<int64_t>(full)) = static_cast<int64_t>(spare);
      }
    }
    room_[spare] -= allotment.granted(0);
    placed_ += allotment.granted(0);
    return absl::OkStatus();
  }

  size_t experts_;
  size_t k_;
  size_t tokens_;
  std::vector<double> scores_;  // The log plan, but for a constant in each row.
  uint64_t capacity_;
  // These two are of all ranks.
  std::vector<uint64_t> room_;
  uint64_t placed_ = 0;
  std::span<int64_t> slots_;
  Share& mine_;
  Collective& group_;
};

absl::StatusOr<Balanced> ChooseBest(const Logits& logits, size_t k, std::span<int64_t> experts) {
  std::vector<double> row(logits.experts);
  std::vector<int64_t> order(logits.experts);
  for (size_t token = 0; token < logits.problems * logits.tokens; ++token) {
    Convert(logits.values.Slice(token * row.size(), row.size()), MutableView(row));
    if (!std::ranges::all_of(row, [](double logit) { return logit <= kMaxLogit; }))
      return Invalid("a logit is NaN, +infinity or above ", kMaxLogit);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + static_cast<ptrdiff_t>(k), std::less(),
                              [&](int64_t expert) { return std::pair(-row[expert], expert); });
    for (size_t i = 0; i < k; ++i)
      experts[token * k + i] = row[order[i]] < -kMaxLogit ? kDropped : order[i];
  }
  return Balanced{{}, {}, logits.tokens};
}

}  // namespace

absl::Status CheckRouteOptions(const RouteOptions& options, size_t experts) {
  if (options.k < 1 || static_cast<size_t>(options.k) > experts) {
    return Invalid("k must be from 1 to the number of experts, ", experts, ", not ", options.k);
  }
  if (!(options.capacity_factor > 0)) {
    return Invalid("capacity_factor must be above 0, not ", options.capacity_factor);
  }
  if (options.least_tokens_an_expert < 0)
    return Invalid("least_tokens_an_expert must not be negative");
  return absl::OkStatus();
}

absl::StatusOr<Balanced> Route(const Logits& logits, const RouteOptions& options, Collective& group,
                               std::span<int64_t> experts) {
  if (const absl::Status valid = CheckRouteOptions(options, logits.experts); !valid.ok()) {
    return group.Refuse(valid);
  }
  const auto k = static_cast<uint32_t>(options.k);
  if (options.inference) return ChooseBest(logits, k, experts);
  // Scalings are balanced only to a tolerance, so where they start would decide close calls.
  const BalanceOptions from_zero = {options.balance.tolerance, options.balance.max_sweeps};
  Share mine = {{.k = k, .capacity_factor = options.capacity_factor}, logits.tokens, {}};
  const uint64_t least_tokens = options.least_tokens_an_expert * logits.experts;
  ABSL_ASSIGN_OR_RETURN(Balanced balanced,
                        Balance(logits, from_zero, group, std::nullopt, mine.terms, least_tokens));
  for (size_t p = 0; p < logits.problems; ++p) {
    const double share = options.capacity_factor * k / static_cast<double>(logits.experts);
    const uint64_t tokens = balanced.real_tokens[p];
    const uint64_t capacity =
        tokens < least_tokens ? tokens : EntriesToKeep(tokens, std::min(1.0, share));
    Assignment assignment(logits.Problem(p),
                          {&balanced.scalings[p * logits.experts], logits.experts}, capacity,
                          experts.subspan(p * logits.tokens * k, logits.tokens * k), mine, group);
    ABSL_RETURN_IF_ERROR(assignment.Run(tokens));
    balanced.load_imbalance = std::max(balanced.load_imbalance, assignment.LoadImbalance());
  }
  return balanced;
}

}  // namespace gradwire::sinkhorn
