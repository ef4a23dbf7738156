#include <cmath>
#include <map>

#include "common/experience/advantages.h"
#include "common/experience/item_format.h"
#include "common/experience/selectors.h"
#include "gradwire/experience.h"
#include "tests/support/checks.h"

namespace gradwire::experience {
namespace {

TEST(Priorities, AMillionUpdatesOverSixteenDecadesNeverDrawAnEmptySlotAndKeepTheFrequencies) {
  SeededRandom random(1);
  PriorityQueueTree tree;
  for (int i = 0; i < 21; ++i) tree.PushBack(1);
  for (int update = 0; update < 1'000'000; ++update) {
    const double priority = update % 7 == 0 ? 0 : std::pow(10, 16 * random.Uniform() - 8);
    tree.Set(random.Below(tree.size()), priority);
    if (update % 100 != 0) continue;
    tree.PopFront();
    tree.PushBack(1e-8);
    const size_t drawn = tree.Draw(random);
    ASSERT_TRUE(drawn < tree.size() && tree.Get(drawn) > 0);
  }
  // A sum that had been kept by differences would now be mostly the rounding of the large ones.
  for (size_t place = 0; place < tree.size(); ++place)
    tree.Set(place, 1e-8 * static_cast<double>(place % 3));
  std::map<size_t, double> counts;
  for (int draw = 0; draw < 42'000; ++draw) ++counts[tree.Draw(random)];
  EXPECT_EQ(counts.size(), 14);
  for (const auto& [place, count] : counts)
    EXPECT_NEAR(count, 2000 * static_cast<double>(place % 3), 250);
}

TEST(Passes, LearnersCoverEveryItemOnceInEquallyManyBatchesThatAreNotEmpty) {
  for (uint64_t size = 0; size < 60; ++size) {
    for (size_t learners : {1, 2, 5}) {
      std::vector<int> seen(size);
      for (size_t learner = 0; learner < learners; ++learner) {
        const auto batches = PassBatches(size, size, learner, learners, 3);
        ASSERT_EQ(batches.size(), (size + 3 * learners - 1) / (3 * learners));
        for (const std::vector<uint64_t>& batch : batches) {
          ASSERT_TRUE(batch.size() <= 3 && (!batch.empty() || size < learners));
          for (uint64_t item : batch) ++seen[item];
        }
      }
      ASSERT_EQ(seen, std::vector<int>(size, 1));
    }
  }
}

TEST(Items, TheStoredItemOpensNormalisesAndCollatesAndNoPrefixOfItDoes) {
  std::string bytes = ReadData("seeds/item/item-1.bin");
  Moments moments;
  moments.Add(bytes);
  NormalizeAdvantages(moments.mean, moments.variance(), bytes);
  const Experience item = DecodeItem(bytes).value();
  const Experience batch = Collate(std::array{item, item}, Packing::kPadded).value();
  EXPECT_THAT(batch.fields.at("advantages").As<Array>()->Numbers(), ElementsAre(-1, 1, -1, 1));
  EXPECT_EQ(SeparateItems(EncodeItems({&item, 1}).value(), 1).value()[0], bytes);
  for (size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_THAT(DecodeItem(bytes.substr(0, length)), FailsWith("bad item"));
  }
}

}  // namespace
}  // namespace gradwire::experience
