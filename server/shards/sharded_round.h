// A leader's attempt at a round. It has the shards do with their slices what a LocalLedger does
// with whole tensors, to the same bits. Sums are each shard's own business. Only what belongs to a
// whole tensor comes together here: norms, a vote's magnitude, and which entries are the largest.
#pragma once

#include <map>
#include <optional>

#include "server/ledger/ledger.h"
#include "server/shards/shard_set.h"

namespace gradwire::server {

// Not thread-safe.
class ShardedRound {
 public:
  // `set` outlives it.
  explicit ShardedRound(ShardSet& set) : set_(set), spec_(set.spec()), striping_(set.striping()) {}

  // Starts an attempt; see Ledger::Screen.
  absl::StatusOr<std::map<uint32_t, PushNorms>> Screen(
      const std::map<uint32_t, v1::Manifest>& pushes);
  // These end it. The shards then hold the round, whose result has this manifest.
  absl::StatusOr<v1::Manifest> Prepare(const RoundInput& input);
  absl::Status PrepareSkip();

 private:
  // What the shards have said of a whole push.
  struct Outline {
    std::vector<bool> present;
    std::vector<float> peaks;
  };

  // `settings` are empty for the tensors that are not selected from.
  absl::StatusOr<std::vector<CompressedTensor>> Select(
      stored::v1::Propose propose, std::span<const std::optional<RoundSettings>> settings);

  ShardSet& set_;
  const ExchangeSpec& spec_;
  const Striping& striping_;
  std::map<uint32_t, Outline> outlines_;
};

}  // namespace gradwire::server
