#include "server/exchange/promised_weights.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "proto/piece.h"

namespace gradwire::server {

PromisedWeights::PromisedWeights(const Layout& layout)
    : layout_(layout), blocks_(layout), arrived_(blocks_.size()), missing_(blocks_.size()) {
  for (const TensorSpec& tensor : layout)
    tensors_.emplace_back(tensor.size(), HeldAs(tensor.dtype));
}

// The blocks that are missing get it too, and are overwritten later.
void PromisedWeights::Apply(std::span<const CompressedTensor> result) {
  for (size_t i = 0; i < result.size(); ++i) AddTo(result[i], 1, tensors_[i].mutable_view());
}

absl::Status PromisedWeights::Add(const v1::Piece& piece, const ResultRing& ring) {
  if (!blocks_.IsPiece(piece.first_block(), piece.blocks()))
    return Invalid("a piece has too many blocks, or lies beyond the weights");
  const auto stretches = blocks_.Stretches(piece.first_block(), piece.blocks());
  ABSL_ASSIGN_OR_RETURN(const std::string data, UnpackPiece(layout_, stretches, piece));
  std::vector<TensorView> values;
  std::string_view rest = data;
  for (const auto& [tensor, begin, count] : stretches) {
    const DType dtype = tensors_[tensor].view().dtype;
    values.push_back(View(rest, dtype).Slice(0, count));
    rest.remove_prefix(count * ByteWidth(dtype));
    if (!std::isfinite(Peak(values.back()))) return Damaged("a weight is not finite");
  }

  const auto target = [&](const WeightBlocks::Stretch& stretch) {
    return tensors_[stretch.tensor].mutable_view().Slice(stretch.begin, stretch.count);
  };
  for (size_t i = 0; i < stretches.size(); ++i) Convert(values[i], target(stretches[i]));
  for (uint64_t round = piece.version() + 1; ring.Find(round) != nullptr; ++round) {
    const PublishedRound& later = *ring.Find(round);
    if (later.result.has_skip_reason()) continue;
    ABSL_ASSIGN_OR_RETURN(const auto result, DecodePayload(later.payload, layout_));
    for (const auto& stretch : stretches)
      AddTo(result[stretch.tensor], 1, target(stretch), stretch.begin);
  }
  for (uint64_t block = piece.first_block(); block < piece.first_block() + piece.blocks();
       ++block) {
    missing_ -= arrived_[block] ? 0 : 1;
    arrived_[block] = true;
  }
  return absl::OkStatus();
}

v1::SupplyResponse PromisedWeights::AskForPiece(uint32_t most_blocks) {
  while (next_ == arrived_.size() || arrived_[next_]) next_ = (next_ + 1) % (arrived_.size() + 1);
  v1::SupplyResponse response;
  response.set_first_block(next_);
  const uint64_t end =
      std::min<uint64_t>(arrived_.size(), next_ + std::clamp(most_blocks, 1U, kMostBlocksInPiece));
  while (next_ < end && !arrived_[next_]) ++next_;
  response.set_blocks(static_cast<uint32_t>(next_ - response.first_block()));
  return response;
}

}  // namespace gradwire::server
