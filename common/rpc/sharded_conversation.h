// A conversation with an exchange that may be spread over shards, as a state machine that does no
// I/O. The leader gets and gives a manifest in place of each payload. This cuts a payload into
// slices before its manifest leaves, and joins the slices that a manifest names, so the inner one
// sees one server.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/round/striping.h"
#include "common/rpc/transfer_client.h"
#include "gradwire/v1/shards.pb.h"

namespace gradwire {

// Not thread-safe.
class ShardedConversation : public Conversation {
 public:
  // `inner` outlives it.
  explicit ShardedConversation(Conversation& inner) : inner_(inner) {}

  // Empty for an exchange on one server.
  const std::vector<std::string>& servers() const { return servers_; }
  // While this holds, the leader's stream is to rest. Carry out SliceRequests, and then call
  // Complete.
  bool awaits_slices() const { return request_ ? !staged_ : response_.has_value(); }
  // One for each shard.
  absl::StatusOr<std::vector<Whole<v1::UseShardRequest>>> SliceRequests();
  absl::Status Complete(std::vector<Whole<v1::UseShardResponse>> responses, absl::Time now);
  void CountSlice(ChunkCount count);

  bool done() const override { return !request_ && !response_ && inner_.done(); }
  std::optional<Whole<v1::RunRequest>> NextRequest() override;
  uint64_t max_payload_bytes() const override;
  void Preview(const v1::RunResponse& head, absl::Time now) override { inner_.Preview(head, now); }
  absl::Status Handle(Whole<v1::RunResponse> response, absl::Time now) override;
  void Disconnect() override;
  void Count(const ChunkCount& count) override { inner_.Count(count); }
  void CountReconnect() override { inner_.CountReconnect(); }

 private:
  absl::Status OnOpened(const v1::Opened& opened);

  Conversation& inner_;
  v1::Open open_;
  v1::SliceName name_;
  std::vector<std::string> servers_;
  std::optional<Striping> striping_;

  // The message whose slices are under way.
  std::optional<Whole<v1::RunRequest>> request_;
  bool staged_ = false;
  std::optional<v1::RunResponse> response_;
  v1::Manifest manifest_;
};

}  // namespace gradwire
