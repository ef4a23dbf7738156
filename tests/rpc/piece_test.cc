#include "proto/piece.h"

#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire {
namespace {

// A piece of one tensor of 1,000 weights of that type, of which every `stride`th has trained.
struct PackedPiece {
  PackedPiece(DType dtype, size_t stride) : layout({{"w", {1000}, dtype}}) {
    std::vector<float> values = Gaussian(1000, 1);
    Tensor narrow(values.size(), dtype);
    Convert(View(values), narrow.mutable_view());
    Convert(narrow.view(), MutableView(values));
    for (size_t i = stride; i < values.size(); i += stride) values[i] += 1e-6F;
    weights = View(values).bytes();
    PackPiece(layout, stretches, weights, piece);
  }

  absl::StatusOr<std::string> Unpack() const { return UnpackPiece(layout, stretches, piece); }

  Layout layout;
  std::vector<WeightBlocks::Stretch> stretches = {{0, 0, 1000}};
  std::string weights;
  v1::Piece piece;
};

TEST(Piece, WeightsTravelInTheirOwnTypeWhereThatIsShorterAndArriveExactly) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const size_t stride : {1, 50, 1000}) {
      const PackedPiece packed(dtype, stride);
      EXPECT_EQ(packed.Unpack().value(), packed.weights);
      const bool narrow = dtype != DType::kFloat32 && stride > 1;
      EXPECT_LT(packed.piece.ByteSizeLong(), narrow ? 2150 : 4020);
    }
  }
}

TEST(Piece, DamageIsNamed) {
  const auto damaged = [](auto damage) {
    PackedPiece packed(DType::kBFloat16, 50);
    damage(packed.piece);
    return packed.Unpack();
  };
  EXPECT_THAT(damaged([](v1::Piece& p) { p.mutable_data()->pop_back(); }), FailsWith("shorter"));
  EXPECT_THAT(damaged([](v1::Piece& p) { p.mutable_data()->push_back(0); }), FailsWith("longer"));
  EXPECT_THAT(damaged([](v1::Piece& p) { p.mutable_rounding()->set_words(0, 7); }),
              FailsWith("digest"));
  EXPECT_THAT(damaged([](v1::Piece& p) { p.mutable_rounding()->set_gaps(3, UINT32_MAX); }),
              FailsWith("does not have"));
  EXPECT_THAT(damaged([](v1::Piece& p) { p.mutable_rounding()->clear_words(); }),
              FailsWith("does not have"));
}

}  // namespace
}  // namespace gradwire
