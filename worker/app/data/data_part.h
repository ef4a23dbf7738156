// One worker's part of the training set, and the order in which it is read.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/app/data/split.h"

namespace gradwire::app {

class DataPart {
 public:
  // See ExamplesOfPart. Under kNone, `part` only chooses the order.
  static absl::StatusOr<DataPart> Create(std::span<const int64_t> labels, Split split, int part,
                                         int parts, uint64_t seed);

  // The examples of step `step`. The part is read in a new random order each epoch, and a batch
  // depends on nothing but its step, so the round alone says where a restarted worker goes on.
  std::vector<uint32_t> Batch(uint64_t step, size_t batch_size);

  size_t size() const { return examples_.size(); }

 private:
  DataPart(std::vector<uint32_t> examples, uint64_t seed)
      : examples_(std::move(examples)), seed_(seed) {}

  std::vector<uint32_t> examples_;
  uint64_t seed_;
  std::optional<uint64_t> epoch_;
  std::vector<uint32_t> order_;
};

}  // namespace gradwire::app
