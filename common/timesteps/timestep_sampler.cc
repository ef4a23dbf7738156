#include "gradwire/timesteps.h"

#include <numeric>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/base/random.h"
#include "common/timesteps/held_rank.h"
#include "gradwire/group_options.h"

namespace gradwire {
namespace {

TimestepSampler::Band BandOf(const TimestepOptions& options, int rank, int world_size) {
  const int64_t sets = world_size / options.sequence_parallel;
  if (options.stratification == Stratification::kAnyRanks) {
    const int64_t band = rank / options.sequence_parallel;
    return {band * options.count, (band + 1) * options.count, sets};
  }
  const int64_t bands =
      options.stratification == Stratification::kOff ? 1 : std::gcd(sets, options.count);
  const int64_t band = rank * bands / world_size;
  return {band * (options.count / bands), (band + 1) * (options.count / bands), 1};
}

}  // namespace

absl::Status TimestepSampler::FindPlace() {
  std::optional<int> rank = options_.rank;
  std::optional<int> world_size = options_.world_size;
  settled_ = (rank && world_size) || world_size == 1;
  if (!settled_) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<RankInWorld> held, HeldRank::Find());
    GroupOptions found;
    if (held) found = {.rank = held->rank, .world_size = held->world_size};
    ABSL_ASSIGN_OR_RETURN(found, WithEnvironment(found));
    // Half a place is completed only from one that agrees with it.
    if (found.rank && (!rank || rank == found.rank) &&
        (!world_size || world_size == found.world_size)) {
      rank = found.rank;
      world_size = found.world_size;
    }
    settled_ = held.has_value();
  }
  if (!rank && world_size.value_or(1) != 1) return Invalid("rank must be given with world_size");
  rank_ = rank.value_or(0);
  const int ranks = world_size.value_or(1);
  // A rank whose world is not known has the whole range, and still draws its own timesteps.
  const bool worldless = !world_size && !options_.rank;
  if (rank_ < 0 || (rank_ >= ranks && !worldless))
    return Invalid("rank ", rank_, " is out of range for a world_size of ", ranks);
  if (options_.sequence_parallel < 1 || ranks % options_.sequence_parallel != 0) {
    return Invalid("sequence_parallel must divide the world_size of ", ranks, ", and ",
                   options_.sequence_parallel, " does not");
  }
  band_ = BandOf(options_, worldless ? 0 : rank_, ranks);
  return absl::OkStatus();
}

absl::StatusOr<TimestepSampler> TimestepSampler::Create(const TimestepOptions& options) {
  if (options.count < 1 || options.count > INT32_MAX) {
    return Invalid("count must be from 1 to ", INT32_MAX, ", not ", options.count);
  }
  if (options.start > INT64_MAX - options.count) return Invalid("start is too large");
  TimestepSampler sampler(options);
  ABSL_RETURN_IF_ERROR(sampler.FindPlace());
  return sampler;
}

absl::StatusOr<TimestepSampler> TimestepSampler::Placed() const {
  TimestepSampler placed = *this;
  if (!settled_) ABSL_RETURN_IF_ERROR(placed.FindPlace());
  return placed;
}

TimestepSampler TimestepSampler::PlacedIfPossible() const { return Placed().value_or(*this); }

TimestepSampler TimestepSampler::WithinSite(int process) const {
  TimestepSampler within = *this;
  within.process_ = process;
  return within;
}

uint64_t TimestepSampler::Stream() const {
  return static_cast<uint64_t>(process_ / options_.sequence_parallel) << 32 |
         static_cast<uint64_t>(rank_ / options_.sequence_parallel);
}

void TimestepSampler::Draw(uint64_t step, std::span<int64_t> out) const {
  const TimestepSampler placed = PlacedIfPossible();
  placed.Fill(SeededRandom(SeededRandom(options_.seed, placed.Stream()).Next(), step).Next(), out);
}

// Programs often give the generators of all ranks one seed.
void TimestepSampler::DrawFrom(uint64_t seed, std::span<int64_t> out) const {
  const TimestepSampler placed = PlacedIfPossible();
  placed.Fill(seed + placed.Stream() * 0xd1342543de82ef95, out);
}

void TimestepSampler::Fill(uint64_t seed, std::span<int64_t> out) const {
  SeededRandom random(seed, static_cast<uint64_t>(band_.begin));
  const auto width = static_cast<uint64_t>(band_.end - band_.begin);
  for (int64_t& timestep : out) {
    // Words beyond the last whole multiple of the width would favour the low timesteps.
    uint64_t word = random.Next();
    while (word >= UINT64_MAX / width * width) word = random.Next();
    timestep = options_.start + (band_.begin + static_cast<int64_t>(word % width)) / band_.divisor;
  }
}

}  // namespace gradwire
