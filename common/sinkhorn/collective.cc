#include "common/sinkhorn/collective.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::sinkhorn {
namespace {

absl::Status CheckSameTerms(const Share& first, const Share& other, size_t rank) {
  const auto same = [&](std::string_view what, auto field) {
    if (other.terms.*field == first.terms.*field) return absl::OkStatus();
    return Invalid("the ranks disagree on ", what, ": rank 0 has ", first.terms.*field,
                   " and rank ", rank, " has ", other.terms.*field);
  };
  const auto other_call = [&] {
    return Invalid("rank ", rank, " is in another routing call than rank 0; all ranks must make ",
                   "the same calls in the same order");
  };
  if (other.terms.combination != first.terms.combination || other.terms.step != first.terms.step) {
    return other_call();
  }
  ABSL_RETURN_IF_ERROR(same("the number of experts", &Terms::experts));
  ABSL_RETURN_IF_ERROR(same("the number of problems", &Terms::problems));
  ABSL_RETURN_IF_ERROR(same("k", &Terms::k));
  ABSL_RETURN_IF_ERROR(same("capacity_factor", &Terms::capacity_factor));
  ABSL_RETURN_IF_ERROR(same("the tolerance", &Terms::tolerance));
  ABSL_RETURN_IF_ERROR(same("max_sweeps", &Terms::max_sweeps));
  ABSL_RETURN_IF_ERROR(same("the checksum of the starting scalings", &Terms::start_checksum));
  return other.values.size() == first.values.size() ? absl::OkStatus() : other_call();
}

double LogSumExpAt(std::span<const Share> shares, size_t index) {
  double peak = -INFINITY;
  for (const Share& share : shares) peak = std::max(peak, share.values[index]);
  if (std::isinf(peak)) return peak;
  double sum = 0;
  for (const Share& share : shares) sum += std::exp(share.values[index] - peak);
  return peak + std::log(sum);
}

void AllotExpert(std::span<const Share> shares, size_t expert, std::vector<double>& out) {
  const size_t experts = shares[0].terms.experts;
  const size_t tiers = shares[0].values.size() / experts - 1;
  const double room = shares[0].values[expert];
  double granted = 0;
  for (size_t tier = 0; tier < tiers; ++tier) {
    for (size_t rank = 0; rank < shares.size(); ++rank) {
      const double asked = shares[rank].values[experts + expert * tiers + tier];
      if (granted + asked > room) {
        out.insert(out.end(),
                   {room, static_cast<double>(tier), static_cast<double>(rank), room - granted});
        return;
      }
      granted += asked;
    }
  }
  out.insert(out.end(), {granted, static_cast<double>(tiers), 0, 0});
}

}  // namespace

absl::StatusOr<Share> Combine(std::span<const Share> shares) {
  Share all = {shares[0].terms, 0, {}};
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    ABSL_RETURN_IF_ERROR(CheckSameTerms(shares[0], shares[rank], rank));
    all.tokens += shares[rank].tokens;
  }
  const size_t size = shares[0].values.size();
  const size_t experts = all.terms.experts;
  if (experts == 0 || size % experts != 0) return Invalid("a share needs numbers for each expert");
  if (all.terms.combination == Combination::kAllot) {
    if (size < 2 * experts) return Invalid("a request for places needs at least one tier");
    for (size_t expert = 0; expert < experts; ++expert) AllotExpert(shares, expert, all.values);
    return all;
  }
  all.values.resize(size);
  for (size_t i = 0; i < size; ++i) {
    if (all.terms.combination == Combination::kSweep) {
      all.values[i] = LogSumExpAt(shares, i);
    } else {
      for (const Share& share : shares) all.values[i] += share.values[i];
    }
  }
  return all;
}

uint64_t RealTokens(std::span<const double> log_masses, uint64_t tokens, double tolerance) {
  double mass = 0;
  for (double log_mass : log_masses) mass += std::exp(log_mass);
  const bool padded = mass < static_cast<double>(tokens) * (1 - tolerance);
  return padded ? static_cast<uint64_t>(std::round(mass)) : tokens;
}

double BalanceError(std::span<const double> log_masses, uint64_t tokens) {
  if (tokens == 0) return 0;
  double error = 0;
  for (double log_mass : log_masses) {
    error += std::fabs(std::exp(log_mass) / static_cast<double>(tokens) -
                       1 / static_cast<double>(log_masses.size()));
  }
  return error;
}

bool Allotment::Take(size_t expert, size_t tier) {
  const std::pair mine(static_cast<double>(tier), static_cast<double>(rank_));
  const std::pair cut(values_[4 * expert + 1], values_[4 * expert + 2]);
  return mine == cut ? values_[4 * expert + 3]-- > 0 : mine < cut;
}

}  // namespace gradwire::sinkhorn
