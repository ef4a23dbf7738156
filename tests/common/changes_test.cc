// The coding of a published model's changes.
#include "common/publication/changes.h"

#include <bit>
#include <cmath>

#include "common/base/random.h"
#include "common/codec/range_coder.h"
#include "hwy/targets.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire::publication {
namespace {

using experience::Array;
using experience::ElementType;

std::vector<Array> TensorsIn(const VersionLayout& layout, std::string& version) {
  std::vector<Array> tensors;
  for (size_t i = 0; i < layout.tensors().size(); ++i)
    tensors.push_back(layout.TensorIn(version.data(), i));
  return tensors;
}

VersionLayout EveryType() {
  std::vector<ModelTensor> tensors = {{"empty", {0}}, {"scalar", {}}};
  for (int type = 0; type <= static_cast<int>(experience::kLastElementType); ++type)
    tensors.push_back({std::to_string(type), {1 + 450 * type}, static_cast<ElementType>(type)});
  return VersionLayout::Create(tensors).value();
}

// One byte in `rarity` of the tensors gets a random value.
std::string Scrambled(const VersionLayout& layout, std::string version, uint64_t rarity) {
  SeededRandom random(rarity);
  for (const Array& tensor : TensorsIn(layout, version)) {
    for (char& byte : std::span(tensor.owner.get(), tensor.bytes().size()))
      byte = random.Below(rarity) == 0 ? static_cast<char>(random.Next()) : byte;
  }
  return version;
}

Changes Between(const VersionLayout& layout, std::string from, std::string to, int threads = 1) {
  Changes changes = EncodeChanges(layout, TensorsIn(layout, to), from.data(), threads);
  EXPECT_TRUE(from == to);
  return changes;
}

TEST(RangeCoder, NumbersOfEveryLengthComeBackAndSkewedBitsCostTheirEntropy) {
  constexpr int kBits = 100'000;
  const auto number = [](int length) { return SeededRandom(length).Next() >> length | 1; };
  const auto bit = [](int i) { return SeededRandom(i).Below(20) == 0; };
  RangeEncoder encoder;
  std::array<NumberModel<6>, 2> numbers;
  std::array<BitModel, 2> bits;
  for (int length = 0; length < 64; ++length) encoder.Number(numbers[0], number(length));
  for (int i = 0; i < kBits; ++i) encoder.Bit(bits[0], bit(i));
  const std::string bytes = std::move(encoder).Finish();
  RangeDecoder decoder(bytes);
  for (int length = 0; length < 64; ++length) ASSERT_EQ(decoder.Number(numbers[1]), number(length));
  for (int i = 0; i < kBits; ++i) ASSERT_EQ(decoder.Bit(bits[1]), bit(i));
  EXPECT_TRUE(decoder.used_exactly());
  const double entropy = -kBits * (0.05 * std::log2(0.05) + 0.95 * std::log2(0.95));
  EXPECT_LT(8 * static_cast<double>(bytes.size()), 1.05 * entropy + 64 * 40);
}

TEST(Changes, AnyBitsOfEveryTypeComeBackOnEveryHighwayTarget) {
  const VersionLayout layout = EveryType();
  const std::string before = Scrambled(layout, std::string(layout.bytes(), 0), 1);
  for (const uint64_t rarity : {2, 50, 100'000}) {
    const std::string after = Scrambled(layout, before, rarity);
    const Changes usual = Between(layout, before, after);
    EXPECT_EQ(usual.checksum, layout.Checksum(after, 1));
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      hwy::GetChosenTarget().Update(hwy::SupportedTargets());
      EXPECT_TRUE(Between(layout, before, after).payload == usual.payload);
      std::string held = before;
      EXPECT_OK(ApplyChanges(layout, usual.payload, usual.checksum, held.data(), 1));
      EXPECT_TRUE(held == after) << hwy::TargetName(target);
    }
    hwy::SetSupportedTargetsForTest(0);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  }
}

TEST(Changes, DamageIsRefusedAndLeavesTheVersionAsItWas) {
  const VersionLayout layout = EveryType();
  const std::string before = Scrambled(layout, std::string(layout.bytes(), 0), 1);
  for (const uint64_t rarity : {2, 300}) {
    const std::string after = Scrambled(layout, before, rarity);
    const Changes changes = Between(layout, before, after);
    SeededRandom random(0);
    for (int trial = 0; trial < 60; ++trial) {
      // The coder's last word has bits to spare.
      std::string damaged = changes.payload;
      const size_t place = random.Below(damaged.size() - 8);
      if (trial % 3 == 0) damaged.resize(place);
      if (trial % 3 == 1) damaged[place] = static_cast<char>(~damaged[place]);
      const uint32_t checksum = changes.checksum + (trial % 3 == 2 ? 1 : 0);
      std::string held = before;
      ASSERT_TRUE(
          absl::IsDataLoss(ApplyChanges(layout, damaged, checksum, held.data(), 1).status()));
      ASSERT_TRUE(held == before);
    }
  }
}

TEST(Changes, ThreadsGiveTheSameBytesAndOnlyChangedTensorsAreNamed) {
  const VersionLayout layout = VersionLayout::Create({{"a", {9'000'000}, ElementType::kUint8},
                                                      {"b", {100}, ElementType::kUint8},
                                                      {"c", {100}, ElementType::kUint8}})
                                   .value();
  ASSERT_EQ(layout.parts().size(), 2);
  std::string held(layout.bytes(), 0);
  std::string after = held;
  after[0] = after[8'999'999] = after.back() = 1;
  const Changes changes = Between(layout, held, after, 2);
  EXPECT_EQ(changes.words, 3);
  EXPECT_TRUE(changes.payload == Between(layout, held, after).payload);
  EXPECT_THAT(ApplyChanges(layout, changes.payload, changes.checksum, held.data(), 2).value(),
              testing::ElementsAre(true, false, true));
  EXPECT_TRUE(held == after);
}

}  // namespace
}  // namespace gradwire::publication
