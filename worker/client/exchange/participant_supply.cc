// How a participant keeps its promise of the first weights.
#include "absl/status/status_macros.h"
#include "common/round/weight_blocks.h"
#include "proto/piece.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {

// The supplier's thread reads a copy, so that the server gets the first weights themselves however
// far the rounds have come, and can roll back to them. A sharded site, which is to make no such
// copy, supplies its part before it trains.
// Small weights go at once, so that a rank that soon leaves again strands no other.
bool Participant::promises() const {
  constexpr uint64_t kSmallBytes = 1 << 14;
  return make_supplier_ &&
         (sharded() || (spec_.recipe.automatic() && MaxPayloadBytes(spec_.layout) > kSmallBytes));
}

absl::Status Participant::SupplyIfLacking() {
  if (!promises() || !client_.opened().lacks_weights()) return absl::OkStatus();
  std::shared_ptr<const Weights> copy;
  if (!sharded()) {
    ABSL_ASSIGN_OR_RETURN(Weights weights, store().CopyWeights());
    copy = std::make_shared<const Weights>(std::move(weights));
  }
  const auto read = [this, copy, version = version_, blocks = WeightBlocks(spec_.layout),
                     base_checksum = store().BaseChecksum()](v1::Piece& piece) {
    if (!blocks.IsPiece(piece.first_block(), piece.blocks()))
      return Damaged("the server asked for blocks that the weights do not have");
    const auto stretches = blocks.Stretches(piece.first_block(), piece.blocks());
    std::string weights;
    copy ? copy->AppendBytes(stretches, weights) : store().ReadWeights(stretches, weights);
    piece.set_version(version);
    piece.set_base_checksum(base_checksum);
    PackPiece(spec_.layout, stretches, std::move(weights), piece);
    return absl::OkStatus();
  };
  if (sharded()) {
    absl::Status supplied = make_supplier_(client_.open(), read)->Run();
    supply_broke_off_ = !supplied.ok();
    return supplied;
  }
  supplier_ = make_supplier_(client_.open(), read);
  supplier_->Begin();
  return absl::OkStatus();
}

}  // namespace gradwire::client
