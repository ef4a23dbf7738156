#include "server/ledger/promised_weights.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "proto/piece.h"

namespace gradwire::server {

PromisedWeights::PromisedWeights(const Layout& layout)
    : layout_(layout),
      blocks_(layout),
      arrived_(blocks_.size()),
      versions_(blocks_.size()),
      missing_(blocks_.size()) {
  for (const TensorSpec& tensor : layout)
    tensors_.emplace_back(tensor.size(), HeldAs(tensor.dtype));
}

absl::Status PromisedWeights::Add(const v1::Piece& piece) {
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

  for (size_t i = 0; const auto& [tensor, begin, count] : stretches)
    Convert(values[i++], tensors_[tensor].mutable_view().Slice(begin, count));
  for (uint64_t block = piece.first_block(); block < piece.first_block() + piece.blocks();
       ++block) {
    missing_ -= arrived_[block] ? 0 : 1;
    arrived_[block] = true;
    versions_[block] = piece.version();
  }
  return absl::OkStatus();
}

absl::StatusOr<PromisedWeights::Taken> PromisedWeights::Take(const ResultRing& ring) && {
  std::optional<Weights> first;
  if (!ring.rounds().empty() &&
      std::ranges::all_of(versions_, [](uint64_t version) { return version == 0; })) {
    ABSL_ASSIGN_OR_RETURN(first, Weights::FromTensors(tensors_));
  }
  for (const PublishedRound& round : ring.rounds()) {
    if (round.result.has_skip_reason()) continue;
    ABSL_ASSIGN_OR_RETURN(const auto result, DecodePayload(round.payload, layout_));
    const auto lacks_it = [&](uint64_t version) { return version < round.result.round(); };
    for (auto from = std::ranges::find_if(versions_, lacks_it); from != versions_.end();) {
      const auto to = std::find_if_not(from, versions_.end(), lacks_it);
      for (const auto& [tensor, begin, count] :
           blocks_.Stretches(from - versions_.begin(), to - from))
        ApplyTo(result[tensor], tensors_[tensor].mutable_view().Slice(begin, count), begin);
      from = std::find_if(to, versions_.end(), lacks_it);
    }
  }
  ABSL_ASSIGN_OR_RETURN(Weights present, Weights::FromTensors(std::move(tensors_)));
  return Taken{std::move(present), std::move(first)};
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
