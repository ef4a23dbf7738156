#include "common/round/weights.h"

#include <bit>
#include <set>

#include "common/tensor/bit_kernels.h"
#include "hwy/targets.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire {
namespace {

TEST(Weights, TheBaseChecksumFollowsEveryKindOfResultAndEveryBit) {
  const Layout layout = LayoutOf({1003});
  Values values = Gaussian(1003, 0);
  Weights weights = Weights::FromModel(layout, std::array{MutableView(values)}).value();
  std::set<uint32_t> seen = {weights.BaseChecksum()};
  for (const Compressor& compressor : EveryCompressor(0.01)) {
    const Values update = Gaussian(1003, seen.size());
    weights.Apply(std::array{CompressOnce(View(update), compressor).value()});
    EXPECT_EQ(weights.BaseChecksum(), Weights::Decode(layout, weights.Encode())->BaseChecksum());
    EXPECT_TRUE(seen.insert(weights.BaseChecksum()).second);
  }
  for (int bit = 0; bit < 30; ++bit) {
    values[1002] = std::bit_cast<float>(std::bit_cast<uint32_t>(values[1002]) ^ 1U << bit);
    EXPECT_TRUE(
        seen.insert(Weights::FromModel(layout, std::array{MutableView(values)})->BaseChecksum())
            .second);
  }
}

TEST(Weights, EveryInstructionSetSumsTheSameHashes) {
  const Values values = Gaussian(1003, 0);
  uint32_t expected = 0;
  for (size_t i = 0; i < values.size(); ++i)
    expected += kernels::HashWord(std::bit_cast<uint32_t>(values[i]), i);
  for (int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target | HWY_STATIC_TARGET);
    EXPECT_EQ(kernels::SumOfHashes(values.data(), values.size()), expected);
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace gradwire
