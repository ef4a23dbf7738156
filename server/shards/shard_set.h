// The shards of an exchange, as its leader commands them. It knows nothing of gRPC.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/payload.h"
#include "common/round/striping.h"
#include "gradwire/stored/v1/commands.pb.h"
#include "gradwire/v1/shards.pb.h"

namespace gradwire::server {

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

  struct Answer {
    stored::v1::Report report;
    std::vector<std::string_view> parts;
    SharedBytes owner;
  };
  using Parts = std::vector<std::string>;
  // As in Command.
  struct Position {
    uint64_t version;
    uint64_t rollbacks;
    uint64_t lineage;
    uint64_t abandoned_lineage;
  };

  ShardSet(ExchangeSpec spec, size_t shards, CallShards call);

  const ExchangeSpec& spec() const { return spec_; }
  const Striping& striping() const { return striping_; }
  size_t shards() const { return striping_.shards(); }

  // What the leader has stored. Each call brings the shards there first.
  void SetPosition(Position position, std::string_view result_manifest);
  uint64_t version() const { return position_.version(); }
  // Each try at the next round has a number, which becomes the lineage if the round is stored.
  void BeginAttempt();
  uint64_t attempt() const { return position_.attempt(); }

  // `fill` completes the command of each shard, and may give it further parts.
  absl::StatusOr<std::vector<Answer>> Tell(
      absl::FunctionRef<Parts(size_t shard, stored::v1::Command&)> fill);
  // The same command to all.
  absl::StatusOr<std::vector<Answer>> Tell(const stored::v1::Command& command);

  absl::Status Drop();
  absl::Status SetFirstWeights(uint32_t rank, const v1::Manifest& manifest);
  absl::Status Confirm();
  absl::Status Shrink();
  absl::StatusOr<Checksums> ComputeChecksums();
  absl::StatusOr<Snapshot> TakeSnapshot(uint64_t round);
  // As of the last of those three: the first result, and the rounds, that all shards have.
  uint64_t oldest_result() const { return oldest_result_; }
  const std::vector<v1::RoundRange>& kept_rounds() const { return kept_rounds_; }

 private:
  absl::StatusOr<std::vector<Answer>> Look(const stored::v1::Look& look);
  absl::StatusOr<Checksums> JoinChecksums(std::span<const Answer> answers) const;

  const ExchangeSpec spec_;
  const Striping striping_;
  const CallShards call_;
  stored::v1::Command position_;
  v1::Manifest last_result_;
  uint64_t oldest_result_ = 0;
  std::vector<v1::RoundRange> kept_rounds_;
};

}  // namespace gradwire::server
