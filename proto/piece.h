// The data of a Piece: weights in their own types where that is shorter, and always exactly.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/round/weight_blocks.h"
#include "gradwire/v1/exchange.pb.h"

namespace gradwire {

// `weights` has the stretches' entries, in the types that they are held in.
void PackPiece(const Layout& layout, std::span<const WeightBlocks::Stretch> stretches,
               std::string weights, v1::Piece& piece);
// The reverse, which checks the length and the digest.
absl::StatusOr<std::string> UnpackPiece(const Layout& layout,
                                        std::span<const WeightBlocks::Stretch> stretches,
                                        const v1::Piece& piece);

}  // namespace gradwire
