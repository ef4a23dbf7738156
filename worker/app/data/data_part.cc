#include "worker/app/data/data_part.h"

#include <algorithm>
#include <numeric>

#include "common/base/errors.h"
#include "common/base/random.h"

namespace gradwire::app {

absl::StatusOr<DataPart> DataPart::Create(std::span<const int64_t> labels, Split split, int part,
                                          int parts, uint64_t seed) {
  std::vector<uint32_t> all(labels.size());
  std::iota(all.begin(), all.end(), 0);
  const uint64_t own_seed = SeededRandom(seed, static_cast<uint64_t>(part) + 1).Next();
  if (split == Split::kNone) return DataPart(std::move(all), own_seed);
  if (std::ssize(all) < parts) {
    return Refused(all.size(), " training examples cannot be split among ", parts, " workers");
  }
  SeededRandom(seed, 0).Shuffle(std::span(all));
  if (split == Split::kByClass) {
    std::ranges::stable_sort(all, {}, [&](uint32_t example) { return labels[example]; });
  }
  const auto boundary = [&](int i) { return all.begin() + std::ssize(all) * i / parts; };
  return DataPart({boundary(part), boundary(part + 1)}, own_seed);
}

std::vector<uint32_t> DataPart::Batch(uint64_t step, size_t batch_size) {
  std::vector<uint32_t> batch;
  for (uint64_t position = step * batch_size; batch.size() < batch_size; ++position) {
    const uint64_t epoch = position / size();
    if (epoch_ != epoch) {
      epoch_ = epoch;
      order_ = examples_;
      SeededRandom(seed_, epoch).Shuffle(std::span(order_));
    }
    batch.push_back(order_[position % size()]);
  }
  return batch;
}

}  // namespace gradwire::app
