#include "worker/app/data/data_part.h"

#include <set>

#include "tests/support/checks.h"

namespace gradwire::app {
namespace {

std::vector<int64_t> CyclingLabels() {
  std::vector<int64_t> labels(103);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<int64_t>(i % 4);
  return labels;
}

TEST(DataPart, TheRanksCoverTheSetOnceAnEpoch) {
  for (const Split split : {Split{Split::kIid}, Split{Split::kByClass}}) {
    std::multiset<uint32_t> seen;
    for (int rank = 0; rank < 4; ++rank) {
      DataPart part = DataPart::Create(CyclingLabels(), split, rank, 4, 1).value();
      std::set<int64_t> classes;
      for (uint32_t example : part.Batch(0, part.size())) {
        seen.insert(example);
        classes.insert(example % 4);
      }
      EXPECT_EQ(classes.size() <= 2, split.kind == Split::kByClass);
    }
    EXPECT_EQ(seen.size(), 103);
    EXPECT_EQ(std::set(seen.begin(), seen.end()).size(), 103);
  }
}

TEST(DataPart, ABatchDependsOnlyOnItsStep) {
  DataPart read_in_order = DataPart::Create(CyclingLabels(), {Split::kIid}, 1, 4, 1).value();
  DataPart resumed = read_in_order;
  for (uint64_t step = 0; step < 9; ++step) read_in_order.Batch(step, 10);
  EXPECT_EQ(resumed.Batch(9, 10), read_in_order.Batch(9, 10));
  EXPECT_NE(resumed.Batch(0, resumed.size()), resumed.Batch(1, resumed.size()));
}

TEST(DataPart, TooFewExamplesAreRefused) {
  EXPECT_THAT(DataPart::Create(CyclingLabels(), {Split::kIid}, 0, 104, 1),
              FailsWith("cannot be split"));
}

}  // namespace
}  // namespace gradwire::app
