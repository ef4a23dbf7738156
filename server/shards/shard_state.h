// Giving shards an exchange's whole state, and taking it back, to create the exchange or to move
// it. A checkpoint is as Ledger::Dump gives it.
#pragma once

#include "server/shards/shard_set.h"

namespace gradwire::server {

absl::Status ScatterState(std::span<const std::string> checkpoint, ShardSet& set);
// Its first part, the record, is left empty.
absl::StatusOr<std::vector<std::string>> GatherState(ShardSet& set);

}  // namespace gradwire::server
