#include "worker/client/exchange/weights_promise.h"

#include "common/round/weight_blocks.h"
#include "proto/piece.h"

namespace gradwire::client {

// Pieces spare a sharded site gathering its weights. Small weights go at once, so that a rank that
// soon leaves again strands no other.
bool WeightsPromise::applies() const {
  constexpr uint64_t kSmallBytes = 1 << 14;
  return make_supplier_ && (store_.sharded() || (spec_.recipe.automatic() &&
                                                 MaxPayloadBytes(spec_.layout) > kSmallBytes));
}

// The supplier's thread reads a copy, so that the server gets the first weights themselves however
// far the rounds have come, and can roll back to them. A sharded site, which is to make no such
// copy, supplies them before it trains.
absl::Status WeightsPromise::Keep(const v1::Open& open, uint64_t version) {
  const Layout& layout = spec_.layout;
  Vectors& vectors = store_.vectors();
  const auto copy = std::make_shared<std::vector<Tensor>>(store_.sharded() ? 0 : layout.size());
  const auto copied = PlacesWhere(layout, [&](size_t i) { return i < copy->size(); });
  vectors.Read(copied, Vector::kPublished, [&](size_t i, const Update& weights) {
    Convert(weights.values, ((*copy)[i] = {weights.size(), weights.values.dtype}).mutable_view());
  });
  const auto read = [&layout, &vectors, copy, version, blocks = WeightBlocks(layout),
                     base_checksum = vectors.BaseChecksum()](v1::Piece& piece) {
    if (!blocks.IsPiece(piece.first_block(), piece.blocks()))
      return Damaged("the server asked for blocks that the weights do not have");
    const auto stretches = blocks.Stretches(piece.first_block(), piece.blocks());
    std::string weights;
    for (const auto& [tensor, begin, count] : stretches) {
      weights.append(copy->empty()
                         ? vectors.Stretch(tensor, Vector::kPublished, begin, count).values.bytes()
                         : (*copy)[tensor].view().Slice(begin, count).bytes());
    }
    piece.set_version(version);
    piece.set_base_checksum(base_checksum);
    PackPiece(layout, stretches, std::move(weights), piece);
    return absl::OkStatus();
  };
  if (store_.sharded()) {
    absl::Status supplied = make_supplier_(open, read)->Run();
    broke_off_ = !supplied.ok();
    return supplied;
  }
  supplier_ = make_supplier_(open, read);
  supplier_->Begin();
  return absl::OkStatus();
}

}  // namespace gradwire::client
