#include "common/round/disagreement.h"

#include <cmath>

#include "common/round/correction.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire {
namespace {

// The highest level of two ranks after those windows. `push` gives a rank's push in a window.
template <typename Push>
double LevelOfTwo(size_t weights, int windows, Push push) {
  const Layout layout = LayoutOf({weights});
  std::vector measures(2, Disagreement(layout));
  const auto tensors = [](const Values& values) {
    return std::vector<CompressedTensor>{{values.size(), DenseForm{View(values), nullptr}}};
  };
  for (int window = 0; window < windows; ++window) {
    Values mean(weights);
    for (int rank = 0; rank < 2; ++rank) {
      const Values own = push(rank, window);
      for (size_t i = 0; i < weights; ++i) mean[i] += own[i] / 2;
      measures[rank].AddPush(tensors(own), 32);
    }
    for (Disagreement& measure : measures) measure.AddResult(tensors(mean), 2);
  }
  return std::max(measures[0].level(), measures[1].level()).value();
}

TEST(Disagreement, NoiseIsNotTakenForOtherDataEvenInATinyModel) {
  for (const size_t weights : {1, 9, 300}) {
    int pulled = 0;
    for (uint64_t seed = 0; seed < 100; ++seed) {
      const double level = LevelOfTwo(weights, 12, [&](int rank, int window) {
        return Gaussian(weights, 1000 * seed + 2 * window + rank);
      });
      pulled += level > 0.3 ? 1 : 0;
    }
    EXPECT_LE(pulled, weights == 300 ? 0 : 5) << weights;
  }
}

TEST(Disagreement, RanksThatPullOneWeightApartDisagree) {
  EXPECT_GT(LevelOfTwo(1, 7, [](int rank, int) { return Values{rank == 0 ? 1.0F : -1.1F}; }), 0.6);
}

TEST(Disagreement, ARankThatOnlyGoesFurtherAgrees) {
  const auto push = [](int rank, int) {
    Values values = Gaussian(300, 1);
    for (float& value : values) value *= rank == 0 ? 1 : 20;
    return values;
  };
  EXPECT_LT(LevelOfTwo(300, 7, push), 0.01);
}

TEST(Sketch, IsTheSameForEveryFormOfATensor) {
  constexpr size_t kWeights = 50'001;
  const Values values = Gaussian(kWeights, 0);
  const auto sketch_of = [](const CompressedTensor& tensor) {
    Sketch sketch(kSketchSize);
    AddToSketch({&tensor, 1}, LayoutOf({kWeights}), sketch);
    return sketch;
  };
  for (const Compressor& compressor : {Stc(0.01), Dgc(0.1), SignSgd()}) {
    const CompressedTensor tensor = CompressOnce(View(values), compressor).value();
    const Values dense = ValuesOf(tensor);
    EXPECT_NE(sketch_of(tensor), Sketch(kSketchSize));
    EXPECT_EQ(sketch_of(tensor), sketch_of({kWeights, DenseForm{View(dense), nullptr}}));
  }
}

TEST(Correction, ChangesNothingForSitesThatAreAlike) {
  const Correction correction =
      CorrectionFor({.disagreement = 0.15, .absent_share = 0.9, .rate_share = 0.1}, 8, true);
  EXPECT_EQ(correction.step_scale, 1);
  EXPECT_EQ(correction.pull, 0);
  EXPECT_EQ(correction.drift_gain, 0);
  EXPECT_EQ(correction.stale_decay, 1);
}

TEST(Correction, ASmallSiteOrOneThatEndedLongAgoHardlyHoldsTheModel) {
  const auto pull = [](double absent_share) {
    return CorrectionFor({.disagreement = 0.9, .absent_share = absent_share}, 1, false).pull;
  };
  EXPECT_DOUBLE_EQ(pull(0.5), 0.25);
  EXPECT_LT(pull(0.01), 0.001);
  EXPECT_GT(pull(0.5 * HoldOfAbsent(100, 400)), 0.05);
  EXPECT_LT(pull(0.5 * HoldOfAbsent(100, 10'000)), 1e-5);
}

TEST(Moments, OnlyPossibleFactorsAreDecoded) {
  EXPECT_EQ(DecodeMoments(EncodeMoments(Values{0, 0x1p-80F, 3})), (Values{0, 0x1p-80F, 3}));
  for (const float bad : {-1.0F, NAN, INFINITY})
    EXPECT_TRUE(DecodeMoments(EncodeMoments(Values{1, bad})).empty()) << bad;
}

}  // namespace
}  // namespace gradwire
