// Workers on different processors train one model, so whole runs must give the bytes that x86-64
// gives.
#include <array>

#include "common/base/random.h"
#include "common/formats/archive.h"
#include "common/round/aggregation.h"
#include "common/round/downlink.h"
#include "common/round/weights.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/support/tensors.h"

namespace gradwire {
namespace {

// Without the C library's functions, whose last bits may differ. Some rows are larger than others.
Values PortableNoise(size_t size, SeededRandom& random) {
  Values values(size);
  for (size_t i = 0; i < size; ++i)
    values[i] = static_cast<float>((static_cast<double>(random.Below(1 << 20)) - (1 << 19)) *
                                   static_cast<double>(1 + i / 150 % 5) / 7e6);
  return values;
}

// Of every payload of three workers and their server, and of the weights.
uint32_t DigestOfRun(const Recipe& recipe) {
  const Layout layout = {{"matrix", {200, 150}}};
  const size_t size = layout[0].size();
  SeededRandom random(1);
  Values first = PortableNoise(size, random);
  Weights weights = Weights::FromModel(layout, std::array{MutableView(first)}).value();
  std::vector<ErrorFeedback> workers(3, ErrorFeedback(recipe.uplink, size));
  Downlink downlink(layout, recipe);
  uint32_t digest = 0;
  for (uint64_t round = 1; round <= 8; ++round) {
    std::array<std::vector<CompressedTensor>, 3> sent;
    std::array<SharedBytes, 3> payloads;
    std::vector<PushedTensors> pushes;
    for (size_t rank = 0; rank < workers.size(); ++rank) {
      const Values update = PortableNoise(size, random);
      const std::array tensors = {
          workers[rank].Compress({View(update)}, {.density = 0.02, .rate = 0.01F}).value()};
      payloads[rank] =
          Share(rank == 0 ? EncodeWithContexts(tensors, layout) : EncodePayload(tensors));
      digest = ChainChecksum(digest, Crc32c(*payloads[rank]));
      sent[rank] = DecodePayload(payloads[rank], layout).value();
      pushes.push_back({sent[rank], recipe.aggregation == Aggregation::kMean ? 0 : 3 + rank});
    }
    const std::vector<CompressedTensor> aggregate = Aggregate(pushes, layout, recipe.aggregation);
    std::optional<AutoRound> automatic;
    if (recipe.automatic()) automatic = {OuterFactorsFor(recipe.rule, {.steps = 4}, 3), 900, 4};
    const SharedBytes result = Share(EncodePayload(downlink.Publish(aggregate, round, automatic)));
    weights.Apply(DecodePayload(result, layout).value());
    for (uint32_t part : {Crc32c(*result), weights.Checksum(), weights.BaseChecksum()})
      digest = ChainChecksum(digest, part);
  }
  return digest;
}

TEST(Portability, WholeRunsGiveTheSameBytesOnEveryProcessor) {
  const Compressor signs = {.method = Method::kSignSgd};
  const std::vector<std::pair<Recipe, uint32_t>> runs = {
      {{.uplink = Dense(),
        .downlink = Dense(),
        .aggregation = Aggregation::kWeightedMean,
        .outer_rate = 0.7,
        .outer_momentum = 0.9},
       3093745349},
      {{.uplink = Stc(0.02), .downlink = Stc(0.02)}, 1405797946},
      {{.uplink = {.method = Method::kDgc, .density = 0.02, .value_bits = 2}, .downlink = Dense()},
       1104663049},
      {{.uplink = signs, .downlink = signs, .aggregation = Aggregation::kVote}, 2023004654},
      {AutoRecipe(Rule::kAutoAdaptive), 3042193016}};
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
    std::cout << "with " << hwy::TargetName(target) << "\n";
    for (const auto& [recipe, on_x86] : runs) EXPECT_EQ(DigestOfRun(recipe), on_x86);
  }
  hwy::SetSupportedTargetsForTest(0);
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
}

}  // namespace
}  // namespace gradwire
