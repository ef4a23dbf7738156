// The leader's side of an exchange that is spread over shards: it has them do with their slices
// what a ledger does with whole tensors, to the same bits. It knows nothing of gRPC.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/payload.h"
#include "common/round/downlink.h"
#include "common/round/striping.h"
#include "gradwire/stored/v1/commands.pb.h"
#include "gradwire/v1/shards.pb.h"
#include "server/exchange/disagreement.h"
#include "server/exchange/guard.h"

namespace gradwire::server {

struct ScreenedPush {
  PushNorms squared_norms;
  Sketch sketch = Sketch(kSketchSize);
};

// Gives each shard its packed command, and waits for their packed reports. Errors are never
// kInternal.
using CallShards =
    std::function<absl::StatusOr<std::vector<SharedBytes>>(std::vector<std::string> commands)>;

// An error changes nothing that a later call does not mend. Not thread-safe.
class ShardSet {
 public:
  struct Checksums {
    uint32_t crc = 0;
    uint32_t base = 0;
  };
  struct Snapshot {
    v1::Manifest manifest;
    uint32_t checksum = 0;
  };

  // As in Command.
  struct Position {
    uint64_t version;
    uint64_t rollbacks;
    uint64_t lineage;
    uint64_t abandoned_lineage;
  };

  ShardSet(ExchangeSpec spec, stored::v1::Placement placement, CallShards call);

  const stored::v1::Placement& placement() const { return placement_; }

  // What the leader has stored. Each call brings the shards there first.
  void SetPosition(Position position, std::string_view result_manifest);
  // That of the last Screen, which becomes the lineage if its round is stored.
  uint64_t attempt() const { return position_.attempt(); }

  // In shard_set_state.cc. A checkpoint is as Ledger::Dump gives it, of the whole exchange.
  absl::Status Install(std::span<const std::string> checkpoint);
  // Its first part, the record, is left empty.
  absl::StatusOr<std::vector<std::string>> Dump();
  absl::Status Drop();

  absl::Status SetFirstWeights(uint32_t rank, const v1::Manifest& manifest);
  absl::Status Confirm();
  absl::Status Shrink();
  absl::StatusOr<Checksums> ComputeChecksums();
  absl::StatusOr<Snapshot> TakeSnapshot(uint64_t round);
  // As of the last of those three: the first result, and the rounds, that all shards have.
  uint64_t oldest_result() const { return oldest_result_; }
  const std::vector<v1::RoundRange>& kept_rounds() const { return kept_rounds_; }

  // In shard_set_rounds.cc. The first starts an attempt at the next round. It measures
  // those pushes, by rank, of which every shard has its slice.
  absl::StatusOr<std::map<uint32_t, ScreenedPush>> Screen(
      const std::map<uint32_t, v1::Manifest>& pushes);
  // These end it. The shards then hold the round, whose result has this manifest.
  absl::StatusOr<v1::Manifest> Prepare(std::span<const stored::v1::Portion> portions,
                                       const std::optional<AutoRound>& automatic, Coding coding,
                                       std::span<const uint32_t> loaded);
  absl::Status PrepareSkip();

 private:
  struct Answer {
    stored::v1::Report report;
    std::vector<std::string_view> parts;
    SharedBytes owner;
  };
  // What the shards have said of a whole push.
  struct Outline {
    std::vector<bool> present;
    std::vector<float> peaks;
  };
  using Parts = std::vector<std::string>;

  size_t shards() const { return striping_.shards(); }
  // `fill` completes the command of each shard, and may give it further parts.
  absl::StatusOr<std::vector<Answer>> Tell(
      absl::FunctionRef<Parts(size_t shard, stored::v1::Command&)> fill);
  absl::StatusOr<std::vector<Answer>> Look(const stored::v1::Look& look);
  absl::StatusOr<Checksums> JoinChecksums(std::span<const Answer> answers) const;
  // `settings` are empty for the tensors that are not selected from.
  absl::StatusOr<std::vector<CompressedTensor>> Select(
      stored::v1::Propose propose, std::span<const std::optional<RoundSettings>> settings);

  const ExchangeSpec spec_;
  const stored::v1::Placement placement_;
  const Striping striping_;
  const CallShards call_;
  stored::v1::Command position_;
  v1::Manifest last_result_;
  std::map<uint32_t, Outline> outlines_;
  uint64_t oldest_result_ = 0;
  std::vector<v1::RoundRange> kept_rounds_;
};

}  // namespace gradwire::server
