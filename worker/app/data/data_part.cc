#include "worker/app/data/data_part.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/random.h"

namespace gradwire::app {

absl::StatusOr<DataPart> DataPart::Create(std::span<const int64_t> labels, Split split, int part,
                                          int parts, uint64_t seed) {
  ABSL_ASSIGN_OR_RETURN(auto examples, ExamplesOfPart(labels, split, part, parts, seed));
  return DataPart(std::move(examples), SeededRandom(seed, static_cast<uint64_t>(part) + 1).Next());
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
