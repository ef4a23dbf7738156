// How a participant keeps its promise of the first weights.
#include "absl/status/status_macros.h"
#include "common/round/weight_blocks.h"
#include "proto/piece.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::client {

// Only the caller's thread can reach a device. So the supplier's thread reads a copy on the host,
// and a sharded site, which is to make no such copy, supplies its part before it trains.
absl::Status Participant::SupplyIfLacking() {
  if (!promises() || !client_.opened().lacks_weights()) return absl::OkStatus();
  const auto read = [this, blocks = WeightBlocks(spec_.layout),
                     base_checksum = store().BaseChecksum()](v1::Piece& piece) {
    if (!blocks.IsPiece(piece.first_block(), piece.blocks()))
      return Damaged("the server asked for blocks that the weights do not have");
    const auto stretches = blocks.Stretches(piece.first_block(), piece.blocks());
    std::string weights;
    {
      const absl::MutexLock lock(weights_mutex_);
      store().ReadWeights(stretches, weights);
      piece.set_version(version_);
    }
    piece.set_base_checksum(base_checksum);
    PackPiece(spec_.layout, stretches, std::move(weights), piece);
    return absl::OkStatus();
  };
  if (sharded()) {
    absl::Status supplied = make_supplier_(client_.open(), read)->Run();
    supply_broke_off_ = !supplied.ok();
    return supplied;
  }
  if (device_) ABSL_RETURN_IF_ERROR(device_->weights().KeepHostCopy());
  supplier_ = make_supplier_(client_.open(), read);
  supplier_->Begin();
  return absl::OkStatus();
}

void Participant::StopSupplier() {
  supplier_.reset();
  if (device_) device_->weights().DropHostCopy();
}

}  // namespace gradwire::client
