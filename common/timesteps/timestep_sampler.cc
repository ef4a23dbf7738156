#include "gradwire/timesteps.h"

#include <numeric>

#include "common/base/errors.h"
#include "common/base/random.h"

namespace gradwire {
namespace {

TimestepSampler::Band BandOf(const TimestepOptions& options) {
  const int64_t sets = options.world_size / options.sequence_parallel;
  if (options.stratification == Stratification::kAnyRanks) {
    const int64_t band = options.rank / options.sequence_parallel;
    return {band * options.count, (band + 1) * options.count, sets};
  }
  const int64_t bands =
      options.stratification == Stratification::kOff ? 1 : std::gcd(sets, options.count);
  const int64_t band = options.rank * bands / options.world_size;
  return {band * (options.count / bands), (band + 1) * (options.count / bands), 1};
}

}  // namespace

absl::StatusOr<TimestepSampler> TimestepSampler::Create(const TimestepOptions& options) {
  if (options.count < 1 || options.count > INT32_MAX) {
    return Invalid("count must be from 1 to ", INT32_MAX, ", not ", options.count);
  }
  if (options.start > INT64_MAX - options.count) return Invalid("start is too large");
  if (options.rank < 0 || options.rank >= options.world_size) {
    return Invalid("rank ", options.rank, " is out of range for a world_size of ",
                   options.world_size);
  }
  if (options.sequence_parallel < 1 || options.world_size % options.sequence_parallel != 0) {
    return Invalid("sequence_parallel must divide the world_size of ", options.world_size, ", and ",
                   options.sequence_parallel, " does not");
  }
  return TimestepSampler(options, BandOf(options));
}

void TimestepSampler::Draw(uint64_t step, std::span<int64_t> out) const {
  const auto set = static_cast<uint64_t>(options_.rank / options_.sequence_parallel);
  DrawFrom(SeededRandom(SeededRandom(options_.seed, set).Next(), step).Next(), out);
}

void TimestepSampler::DrawFrom(uint64_t seed, std::span<int64_t> out) const {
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
