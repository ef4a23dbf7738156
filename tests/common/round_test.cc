// Error feedback, and the two ends of a round that are built on it.
#include <cfloat>

#include "absl/status/status_macros.h"
#include "common/round/aggregation.h"
#include "common/round/downlink.h"
#include "common/round/host_vectors.h"
#include "common/round/push_rule.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

// After GoogleTest, which it extends.
#include "rapidcheck/gtest.h"

namespace gradwire {
namespace {

Compressor DgcWith(double density, double momentum, double clip_norm = 0) {
  return {.method = Method::kDgc, .density = density, .momentum = momentum, .clip_norm = clip_norm};
}

// A worker's half of a round, for float32 tensors of these sizes.
class Uplink {
 public:
  Uplink(Layout layout, const Compressor& compressor, int world_size = 1, bool rewinds = false)
      : spec_{ExchangeKind::kWeights, std::move(layout), {.uplink = compressor}},
        vectors_(spec_.layout, rewinds),
        rule_(MakePushRule(spec_, world_size, 0)) {}

  HostVectors& vectors() { return vectors_; }

  // Until there are published weights, the model is the update.
  absl::StatusOr<Encoded> Push(std::span<Values> model, uint64_t round = 1, double rate = 1) {
    slots_.clear();
    for (Values& tensor : model) slots_.push_back({.values = MutableView(tensor), .rate = rate});
    ABSL_RETURN_IF_ERROR(vectors_.Bind(slots_));
    return rule_->Push(vectors_, {.model = slots_, .round = round});
  }

  std::string State() const {
    std::string bytes;
    for (size_t i = 0; i < spec_.layout.size(); ++i) {
      for (const Vector vector : rule_->Unsent())
        bytes.append(View(vectors_.Floats(i, vector)).bytes()).push_back('|');
    }
    return bytes;
  }

 private:
  const ExchangeSpec spec_;
  HostVectors vectors_;
  const std::unique_ptr<PushRule> rule_;
  std::vector<Slot> slots_;
};

Values Send(Uplink& uplink, Values update, double rate = 1, uint64_t round = 1) {
  return DecodeValues(*uplink.Push({&update, 1}, round, rate).value().payload, update.size());
}

Values Publish(Downlink& downlink, std::span<const CompressedTensor> aggregate, uint64_t round) {
  return DecodeValues(EncodePayload(downlink.Publish(aggregate, round)), aggregate[0].size);
}

std::vector<CompressedTensor> AggregateOf(const std::vector<Values>& updates,
                                          const Compressor& compressor, Aggregation aggregation,
                                          const std::vector<uint64_t>& examples = {1, 1, 1, 1}) {
  std::vector<CompressedTensor> tensors;
  tensors.reserve(updates.size());
  std::vector<PushedTensors> pushes;
  for (const Values& update : updates) {
    tensors.push_back(CompressOnce(View(update), compressor).value());
    pushes.push_back({{&tensors.back(), 1}, examples[pushes.size()]});
  }
  return Aggregate(pushes, LayoutOf({updates[0].size()}), aggregation);
}

RC_GTEST_PROP(ErrorFeedback, SentPlusResidualIsTheTotal, ()) {
  const size_t size = *rc::gen::element<size_t>(1, 7, 130, 2500);
  Compressor compressor =
      EveryCompressor(*rc::gen::element(0.01, 0.3, 1.0))[*rc::gen::element(1, 2, 3, 4)];
  compressor.sample_fraction = *rc::gen::element(1.0, 0.1);
  ErrorFeedback feedback(compressor, size);
  std::vector<double> unsent(size);
  for (uint64_t round = 0; round < 5; ++round) {
    const Values update =
        AwkwardTensor(*rc::gen::element(0, 3, 4, 5), size, *rc::gen::arbitrary<uint64_t>());
    const auto sent = feedback.Compress({View(update)}, {compressor.density, round}).value();
    const Values received = DecodeValues(EncodePayload({&sent, 1}), size);
    for (size_t i = 0; i < size; ++i) unsent[i] += static_cast<double>(update[i]) - received[i];
  }
  for (size_t i = 0; i < size; ++i) RC_ASSERT(std::fabs(unsent[i] - feedback.residual()[i]) < 1e-5);
}

TEST(ErrorFeedback, SignSgdKeepsNoResidual) {
  ErrorFeedback feedback(SignSgd(), 3);
  const Values update = {5, 0, -0.25};
  const CompressedTensor sent = feedback.Compress({View(update)}, {}).value();
  feedback.Add(sent, 1);
  EXPECT_THAT(ValuesOf(sent), ElementsAre(1, 0, -1));
  EXPECT_THAT(feedback.residual(), IsEmpty());
}

TEST(Uplink, ABadValueInTheLastTensorChangesNoState) {
  Uplink uplink(LayoutOf({4, 4}), DgcWith(0.25, 0.9));
  std::array<Values, 2> updates = {Values{1, 2, 3, 4}, Values{1, 2, 3, 4}};
  ASSERT_OK(uplink.Push(updates));
  const std::string before = uplink.State();
  for (const float bad : {NAN, INFINITY, -INFINITY, FLT_MAX}) {
    updates[1][3] = bad;
    EXPECT_THAT(uplink.Push(updates, 2), FailsWith("tensor \"t1\": a value"));
    EXPECT_EQ(uplink.State(), before);
  }
}

TEST(Update, TheCheckLooksAtTheDifferenceWhenTheBoundsAloneCannotTell) {
  const Values large = {1e20F, 0};
  const Values small = {1, 0};
  EXPECT_THAT(Update({View(large), View(large), 1, 1e20}).Check(1e10), IsOk());
  EXPECT_THAT(Update({View(small), View(large), 1, 1e20}).Check(1e10), FailsWith("over the limit"));
  EXPECT_THAT(Update({View(small), View(large)}).Check(1e10), FailsWith("over the limit"));
  EXPECT_THAT(Update({View(small), {}, -1e11}).Check(1e10), FailsWith("over the limit"));
  EXPECT_THAT(Update({View(small), {}, NAN}).Check(1e10), FailsWith("not finite"));
}

TEST(Uplink, SparseCompressorsRewindWritableValuesAndSendTheSame) {
  const Values base = Gaussian(5003, 1);
  const Values stepped = Gaussian(base.size(), 2);
  for (const Compressor& compressor : {Stc(0.01), Stc(1), DgcWith(0.01, 0.9, 1)}) {
    const auto encode = [&](Values& model, bool rewinds) {
      Uplink uplink(LayoutOf({base.size()}), compressor, 1, rewinds);
      uplink.vectors().Put(Vector::kPublished,
                           std::array{CompressOnce(View(base), Dense()).value()});
      return *uplink.Push({&model, 1}).value().payload;
    };
    Values model = stepped;
    Values untouched = stepped;
    EXPECT_EQ(encode(model, true), encode(untouched, false));
    EXPECT_EQ(untouched, stepped);
    EXPECT_EQ(model, base);
  }
}

TEST(Uplink, DgcCorrectsAndMasksMomentum) {
  Uplink uplink(LayoutOf({2}), DgcWith(0.5, 0.5));
  EXPECT_THAT(Send(uplink, {4, 2}), ElementsAre(4, 0));    // u = v = (0, 2) afterwards.
  EXPECT_THAT(Send(uplink, {1, 2}), ElementsAre(0, 5));    // u = (1, 3) and v = (1, 5).
  EXPECT_THAT(Send(uplink, {0, 1}), ElementsAre(1.5, 0));  // u = (0.5, 1) and v = (1.5, 1).
}

TEST(Uplink, DgcClipsTheGradientToItsShareOfTheNorm) {
  Uplink uplink(LayoutOf({2}), DgcWith(1, 0, 5), 4);
  EXPECT_THAT(Send(uplink, {3, 4}), ElementsAre(1.5, 2));
  EXPECT_THAT(Send(uplink, {1, 1}), ElementsAre(1, 1));
  EXPECT_THAT(Send(uplink, {0.75, 1}, /*rate=*/0.25), ElementsAre(0.375, 0.5));
}

TEST(Uplink, WarmUpDividesTheDensityByFourEachStage) {
  Uplink uplink(LayoutOf({4096}), Dgc(0.002));
  const std::map<uint64_t, int> counts = {{1, 1024}, {40, 1024}, {41, 256},         {81, 64},
                                          {160, 16}, {161, 9},   {1'000'000'000, 9}};
  for (const auto& [round, count] : counts) {
    const Values sent = Send(uplink, Gaussian(4096, round), 1, round);
    EXPECT_EQ(4096 - std::ranges::count(sent, 0.0F), count) << round;
  }
}

TEST(Uplink, SignSgdSendsTheSignOfItsMomentumTimesTheRate) {
  Uplink uplink(LayoutOf({2}), {.method = Method::kSignSgd, .momentum = 0.9});
  Send(uplink, {10, -10});
  EXPECT_THAT(Send(uplink, {-1, 20}, 0.25), ElementsAre(0.25, 0.25));
}

TEST(Aggregation, MeansAreTheSameForSparseAndDensePushes) {
  const std::vector<Values> updates = {AwkwardTensor(3, 50'000, 1), AwkwardTensor(3, 50'000, 2),
                                       AwkwardTensor(3, 50'000, 3)};
  Values expected(50'000);
  for (size_t i = 0; i < expected.size(); ++i) {
    expected[i] =
        static_cast<float>((1.0 * updates[0][i] + 2.0 * updates[1][i] + 5.0 * updates[2][i]) / 8);
  }
  for (const Compressor& lossless : {Dense(), Dgc(1)}) {
    EXPECT_EQ(ValuesOf(AggregateOf(updates, lossless, Aggregation::kWeightedMean, {1, 2, 5})[0]),
              expected);
  }
}

TEST(Aggregation, TheMeanCountsExamplesAndDoesNotOverflow) {
  EXPECT_THAT(
      ValuesOf(AggregateOf({{FLT_MAX, 1}, {FLT_MAX, 2}}, Dense(), Aggregation::kMean, {1, 9})[0]),
      ElementsAre(FLT_MAX, 1.9F));
  EXPECT_THAT(ValuesOf(AggregateOf({{1}, {2}}, Dense(), Aggregation::kWeightedMean, {0, 0})[0]),
              ElementsAre(1.5));
}

TEST(Aggregation, BuffersGetTheMeanOfTheirValuesOrTheIntegersOfOneRank) {
  const Layout layout = {{"variance", {2}, DType::kFloat32, Role::kBuffer},
                         {"order", {2}, DType::kInt64, Role::kBuffer}};
  const auto push = [](const Values& variance, const Values& order) {
    return std::vector{Replacement(View(variance), DType::kFloat32),
                       Replacement(View(order), DType::kInt64)};
  };
  const std::vector<CompressedTensor> unchanged(2, {2, SparseForm{}});
  const std::vector<CompressedTensor> left_out(2, {2, AbsentForm{}});
  const auto first = push({0, 4}, {1, 0});
  const auto second = push({0, 1}, {7, 8});
  const std::vector<PushedTensors> pushes = {
      {unchanged, 1}, {left_out, 5}, {first, 1}, {second, 2}};
  const std::string payload = EncodePayload(Aggregate(pushes, layout, Aggregation::kMean));
  const auto result = DecodePayload(payload, layout).value();
  Values variance = {8, 2};
  ApplyTo(result[0], MutableView(variance));
  EXPECT_THAT(variance, ElementsAre(2, 2));
  EXPECT_THAT(ValuesOf(result[1]), ElementsAre(1, 0));
}

TEST(Aggregation, AVoteGivesTheMajoritysSignAndATieZero) {
  const std::vector<Values> updates = {{9, 1, 0, -1, 0}, {-1, -1, 0, -1, 0}, {-1, 0, 0, 1, 2}};
  EXPECT_THAT(ValuesOf(AggregateOf(updates, SignSgd(), Aggregation::kVote)[0]),
              ElementsAre(-1, 0, 0, -1, 1));
}

TEST(Downlink, KeepsItsOwnResidualAndLeavesAbsentTensorsAlone) {
  Downlink downlink(LayoutOf({3}), RecipeFor(Stc(0.3)));
  const auto first = AggregateOf({{1, -4, 2}}, Dense(), Aggregation::kMean);
  EXPECT_THAT(Publish(downlink, first, 1), ElementsAre(0, -4, 0));
  const std::vector<CompressedTensor> absent = {{3, AbsentForm{}}};
  EXPECT_TRUE(downlink.Publish(absent, 2)[0].absent());
  const std::vector<CompressedTensor> zero = {{3, SparseForm{}}};
  EXPECT_THAT(Publish(downlink, zero, 3), ElementsAre(0, 0, 2));
}

TEST(Downlink, TheOuterStepIsNesterovMomentum) {
  Downlink downlink(LayoutOf({1}), {.outer_rate = 2, .outer_momentum = 0.5});
  const auto one = AggregateOf({{1}}, Dense(), Aggregation::kMean);
  EXPECT_THAT(Publish(downlink, one, 1), ElementsAre(2 * (1 + 0.5 * 1)));
  EXPECT_THAT(Publish(downlink, one, 2), ElementsAre(2 * (1 + 0.5 * 1.5)));
}

TEST(Downlink, ReplayingARoundGivesTheSameState) {
  const Recipe recipe = {.downlink = Stc(0.05), .outer_rate = 0.7, .outer_momentum = 0.9};
  Downlink live(LayoutOf({500}), recipe);
  Downlink replayed(LayoutOf({500}), recipe);
  for (uint64_t round = 1; round < 10; ++round) {
    const auto aggregate = AggregateOf({Gaussian(500, round)}, Dgc(0.1), Aggregation::kMean);
    const std::string payload = EncodePayload(live.Publish(aggregate, round));
    replayed.Follow(aggregate, {}, DecodePayload(payload, LayoutOf({500})).value());
  }
  EXPECT_EQ(replayed.Parts(), live.Parts());
}

// The sender of a payload uses the tensors that it encoded, and never decodes it.
RC_GTEST_PROP(Encoded, HoldsTheBitsThatItsPayloadDecodesTo, ()) {
  const size_t size = *rc::gen::element<size_t>(1, 130, 2500);
  const Layout layout = LayoutOf({size, size});
  const Compressor compressor =
      *rc::gen::elementOf(EveryCompressor(*rc::gen::element(0.01, 0.3, 1.0)));
  const Values values =
      AwkwardTensor(*rc::gen::element(0, 3, 4, 5), size, *rc::gen::arbitrary<uint64_t>());
  const Encoded encoded =
      Encode({CompressOnce(View(values), compressor).value(), {size, AbsentForm{}}}, layout,
             *rc::gen::element(Coding::kGolomb, Coding::kContext));
  const auto decoded = DecodePayload(encoded.payload, layout).value();
  RC_ASSERT(View(ValuesOf(encoded.tensors[0])).bytes() == View(ValuesOf(decoded[0])).bytes());
  RC_ASSERT(encoded.tensors[1].absent() && decoded[1].absent());
}

TEST(Recipe, LayoutsMayNameTensorsDifferentlyButNotOrderThemDifferently) {
  const Layout layout = {{"a", {2}}, {"b", {2}}};
  EXPECT_OK(CheckSameLayout(layout, {{"module.a", {2}}, {"module.b", {2}}}));
  EXPECT_THAT(CheckSameLayout(layout, {{"b", {2}}, {"a", {2}}}),
              FailsWith("has place 0, expected 1"));
}

TEST(Recipe, BadSettingsAreNamed) {
  for (const double density : {0.0, -1.0, 1.01, double{NAN}}) {
    EXPECT_THAT(Validate(Stc(density)), FailsWith("density must be"));
  }
  EXPECT_THAT(Validate(Compressor{.method = Method::kStc, .momentum = 0.9}),
              FailsWith("momentum does not apply"));
  EXPECT_THAT(Validate(WithValueBits(Dgc(), 8)), FailsWith("value_bits"));
  EXPECT_THAT(Validate(Recipe{.aggregation = Aggregation::kVote}), FailsWith("needs the uplink"));
  EXPECT_THAT(Validate(Recipe{.downlink = SignSgd()}), FailsWith("needs aggregation by vote"));
  EXPECT_THAT(ValidateLayout({{"a", {1 << 20, 1 << 20}}}), FailsWith("over the limit"));
  EXPECT_THAT(ValidateLayout({{"a\n", {1}}, {"a\n", {1}}}), FailsWith("\"a\\n\" appears twice"));
}

}  // namespace
}  // namespace gradwire
