#include "proto/piece.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/errors.h"
#include "common/formats/archive.h"
#include "common/tensor/tensor.h"

namespace gradwire {
namespace {

constexpr size_t kWordBytes = sizeof(uint32_t);

DType NarrowType(DType dtype) { return dtype == DType::kIntegerAsFloat64 ? HeldAs(dtype) : dtype; }

// Converts each stretch between the types that `from` and `to` give for its tensor's.
absl::StatusOr<std::string> Retyped(const Layout& layout,
                                    std::span<const WeightBlocks::Stretch> stretches,
                                    std::string_view data, DType (*from)(DType),
                                    DType (*to)(DType)) {
  std::string out;
  for (const auto& [tensor, begin, count] : stretches) {
    const TensorView values = View(data, from(layout[tensor].dtype));
    if (values.size < count) return Damaged("a piece is shorter than its blocks");
    Tensor converted(count, to(layout[tensor].dtype));
    Convert(values.Slice(0, count), converted.mutable_view());
    out.append(converted.view().bytes());
    data.remove_prefix(count * ByteWidth(values.dtype));
  }
  if (!data.empty()) return Damaged("a piece is longer than its blocks");
  return out;
}

}  // namespace

void PackPiece(const Layout& layout, std::span<const WeightBlocks::Stretch> stretches,
               std::string weights, v1::Piece& piece) {
  piece.set_digest(Crc32c(weights));
  piece.clear_rounding();
  std::string narrow = Retyped(layout, stretches, weights, HeldAs, NarrowType).value();
  if (narrow.size() < weights.size()) {
    const std::string rounded = Retyped(layout, stretches, narrow, NarrowType, HeldAs).value();
    v1::Rounding rounding;
    for (size_t at = 0, next = 0; at < weights.size(); at += kWordBytes) {
      const size_t width = std::min(kWordBytes, weights.size() - at);
      if (std::memcmp(&weights[at], &rounded[at], width) == 0) continue;
      uint32_t word = 0;
      std::memcpy(&word, &weights[at], width);
      rounding.add_gaps(static_cast<uint32_t>((at - next) / kWordBytes));
      rounding.add_words(word);
      next = at + kWordBytes;
    }
    if (narrow.size() + rounding.ByteSizeLong() < weights.size()) {
      *piece.mutable_rounding() = std::move(rounding);
      weights = std::move(narrow);
    }
  }
  piece.set_data(std::move(weights));
}

absl::StatusOr<std::string> UnpackPiece(const Layout& layout,
                                        std::span<const WeightBlocks::Stretch> stretches,
                                        const v1::Piece& piece) {
  auto weights =
      Retyped(layout, stretches, piece.data(), piece.has_rounding() ? NarrowType : HeldAs, HeldAs);
  if (!weights.ok()) return weights;
  const v1::Rounding& rounding = piece.rounding();
  uint64_t at = 0;
  for (int i = 0; i < rounding.gaps_size(); ++i, at += kWordBytes) {
    at += uint64_t{rounding.gaps(i)} * kWordBytes;
    if (i >= rounding.words_size() || at >= weights->size())
      return Damaged("a piece corrects a weight that it does not have");
    const uint32_t word = rounding.words(i);
    std::memcpy(&(*weights)[at], &word, std::min<size_t>(kWordBytes, weights->size() - at));
  }
  if (Crc32c(*weights) != piece.digest()) return Damaged("a piece does not match its digest");
  return weights;
}

}  // namespace gradwire
