// A leader's ledger. Its tensors lie on the shards, and it has a manifest for each payload. A round
// or a rollback has happened once the leader has stored it; a shard that does not hear so then will
// with the next command.
#pragma once

#include <functional>
#include <memory>

#include "server/ledger/ledger.h"
#include "server/shards/shard_set.h"

namespace gradwire::server {

using ConnectToShards = std::function<CallShards(const stored::v1::Placement&)>;

// An empty ledger for that placement: a leader's if it has servers, and otherwise a LocalLedger.
absl::StatusOr<std::unique_ptr<Ledger>> MakeLedger(const LedgerContext& context, ExchangeSpec spec,
                                                   const stored::v1::Placement& placement,
                                                   const ConnectToShards& connect);
// These are Ledger's, for either kind.
absl::StatusOr<std::unique_ptr<Ledger>> LoadLedger(const LedgerContext& context,
                                                   const ConnectToShards& connect);
absl::Status MoveLedger(Ledger& ledger, const std::vector<std::string>& servers,
                        const ConnectToShards& connect);

}  // namespace gradwire::server
