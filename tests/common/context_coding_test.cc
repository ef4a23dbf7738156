#include "common/codec/context_coding.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/codec/fixed_point.h"
#include "common/compression/bit_counts.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire {
namespace {

Layout MatrixLayout(int64_t rows, int64_t columns) {
  return {{"m", {rows, columns}, DType::kFloat32}};
}

// Entries whose chances and signs are products of a row's and a column's.
CompressedTensor Structured(SeededRandom& random, size_t rows, size_t columns, double density,
                            ValueCoding coding) {
  const auto draw = [&] { return (random.Below(2) == 0 ? -4 : 4) * std::pow(random.Uniform(), 3); };
  std::vector<double> of_columns(columns);
  std::ranges::generate(of_columns, draw);
  SparseForm sparse = {.coding = coding};
  for (size_t row = 0; row < rows; ++row) {
    const double of_row = draw();
    for (size_t column = 0; column < columns; ++column) {
      const double product = of_row * of_columns[column];
      if (random.Uniform() >= density * std::fabs(product) && density < 10) continue;
      sparse.indices.push_back(static_cast<uint32_t>(row * columns + column));
      const auto level = static_cast<float>(coding == ValueCoding::kSign ? 1 : 1 + random.Below(2));
      sparse.values.push_back((product < 0) != (random.Below(10) == 0) ? -level : level);
    }
  }
  return {rows * columns, std::move(sparse)};
}

TEST(ContextCoding, AnyTensorDecodesToTheFormOfItsGolombRecordAndIsNoLarger) {
  constexpr std::array kCodings = {ValueCoding::kSign, ValueCoding::kTwoBit, ValueCoding::kBFloat16,
                                   ValueCoding::kFloat32};
  SeededRandom random(1);
  int with_contexts = 0;
  for (int trial = 0; trial < 600; ++trial) {
    SCOPED_TRACE(trial);
    const size_t rows = 1 + random.Below(trial % 7 == 0 ? 2 : 60);
    const size_t columns = 1 + random.Below(trial % 5 == 0 ? 3 : 200);
    const CompressedTensor tensor = Structured(
        random, rows, columns, std::pow(10, 3.5 * random.Uniform() - 2.3), kCodings.at(trial % 4));
    // Twice, so that one record must end where the next begins.
    const Layout one = MatrixLayout(static_cast<int64_t>(rows), static_cast<int64_t>(columns));
    const Layout layout = {one[0], one[0]};
    const std::string golomb = EncodePayload(std::array{tensor, tensor});
    const std::string coded = EncodeWithContexts(std::array{tensor, tensor}, layout);
    const auto decoded = DecodePayload(coded, layout);
    ASSERT_OK(decoded);
    EXPECT_EQ(EncodePayload(*decoded), golomb);
    EXPECT_EQ((*decoded)[1].form.index(), DecodePayload(golomb, layout).value()[1].form.index());
    EXPECT_EQ(HasContextCoding(coded), coded.size() < golomb.size());
    with_contexts += HasContextCoding(coded) ? 1 : 0;
  }
  EXPECT_GT(with_contexts, 250);
}

TEST(ContextCoding, RowsAndColumnsThatDifferTakeFewerBitsThanTheBoundOfIndependentOnes) {
  SeededRandom random(2);
  const CompressedTensor tensor = Structured(random, 400, 500, 0.02, ValueCoding::kSign);
  const std::string coded = EncodeWithContexts({&tensor, 1}, MatrixLayout(400, 500));
  EXPECT_LT(8.0 * static_cast<double>(coded.size()), 0.85 * EntropyBits(tensor));
}

TEST(ContextCoding, AFewEntriesOfAHugeTensorTakeNoMemoryForTheRest) {
  for (const Layout& layout : {MatrixLayout(1 << 29, 4), MatrixLayout(2, 1 << 30)}) {
    SparseForm sparse = {.values = std::vector(1000, 1.0F), .coding = ValueCoding::kSign};
    for (uint32_t i = 0; i < 1000; ++i) sparse.indices.push_back(INT32_MAX - 1999 + 2 * i);
    const CompressedTensor tensor = {size_t{1} << 31, sparse};
    const std::string coded = EncodeWithContexts({&tensor, 1}, layout);
    EXPECT_EQ(std::get<SparseForm>(DecodePayload(coded, layout).value()[0].form).indices,
              sparse.indices);
  }
}

TEST(ContextCoding, GoldenFilesPinEveryKind) {
  const Layout layout = MatrixLayout(48, 80);
  for (const char* kind :
       {"float32", "bfloat16", "signs", "two-bit", "sign-planes", "few", "padded"}) {
    const std::string coded = ReadData(absl::StrCat("payload-2/", kind, ".bin"));
    const std::string golomb = ReadData(absl::StrCat("payload-2/", kind, ".golomb.bin"));
    ASSERT_TRUE(HasContextCoding(coded));
    EXPECT_EQ(EncodePayload(DecodePayload(coded, layout).value()), golomb) << kind;
    EXPECT_EQ(EncodeWithContexts(DecodePayload(golomb, layout).value(), layout), coded) << kind;
  }
}

TEST(ContextCoding, DamageIsNamed) {
  const Layout layout = MatrixLayout(48, 80);
  const std::string coded = ReadData("payload-2/signs.bin");
  for (size_t length = 0; length < coded.size(); ++length)
    EXPECT_THAT(DecodePayload(coded.substr(0, length), layout), FailsWith("bad payload")) << length;
  EXPECT_THAT(DecodePayload(coded + "x", layout), FailsWith("follow the last tensor"));
  EXPECT_THAT(DecodePayload("\1" + coded.substr(1), layout), FailsWith("is unknown"));
  EXPECT_THAT(DecodePayload(coded, MatrixLayout(10, 80)), FailsWith("do not fit its shape"));
  // A claim of 2^28 signs in a dozen bytes.
  const std::string boast("\2\xd7\x80\x80\x80\x80\1\0\0\x80\x3f\0\0\0", 14);
  EXPECT_THAT(DecodePayload(boast, MatrixLayout(1 << 15, 1 << 15)), FailsWith("truncated"));
}

TEST(FixedPoint, LogarithmsAndPowersAreCloseAndKeepTheirOrder) {
  SeededRandom random(3);
  for (int trial = 0; trial < 20000; ++trial) {
    const auto x = static_cast<uint32_t>(1 + (random.Below(UINT32_MAX - 1) >> random.Below(32)));
    EXPECT_NEAR(static_cast<double>(fixed::Log2(x)) * 0x1p-32, std::log2(x), 4e-6);
    EXPECT_LE(fixed::Log2(x), fixed::Log2(x + 1));
    const uint64_t y = random.Below(40 << 8) << 24;
    EXPECT_NEAR(static_cast<double>(fixed::NegativePower(y + x)) * 0x1p-32,
                std::exp2(-static_cast<double>(y + x) * 0x1p-32), 2e-6);
    EXPECT_GE(fixed::NegativePower(y), fixed::NegativePower(y + x));
    EXPECT_GE(fixed::NegativePower(y + (1 << 24) - 1), fixed::NegativePower(y + (1 << 24)));
  }
}

}  // namespace
}  // namespace gradwire
