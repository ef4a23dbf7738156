// Carries a Conversation over gRPC, on as many streams as it takes.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/rpc/rpc_stream.h"
#include "common/rpc/shard_calls.h"
#include "common/rpc/sharded_conversation.h"

namespace gradwire {

// Not thread-safe, but one thread may go on where another's Run stopped.
class ExchangeConnection {
 public:
  // `endpoint` and `conversation` outlive it. `round_trip` gives the link's delay, if that is
  // known.
  ExchangeConnection(const Endpoint& endpoint, Conversation& conversation, absl::Duration timeout,
                     absl::Duration lease, std::function<absl::Duration()> round_trip = nullptr);

  // Moves bytes until the conversation is done, fails for good, or `deadline` ends, which progress
  // renews. The last leaves the stream open, as does a stalemate (see Waiting) if it `yields`.
  absl::Status Run(Deadline& deadline, bool yields = false);
  // Hands the next chunk to the stream, if that is open and free. Does not block.
  void StartWrite();
  // Closes the stream, which withdraws a push from its round.
  void Disconnect() { Drop(/*broken=*/false); }

  bool stalemate() const { return transfers_.stalemate(); }
  // For people: what Run is doing, or what holds it up.
  std::string Describe() const;
  // The same after a timeout, to follow its place in a sentence. It may try the server again.
  std::string ExplainTimeout() const;

 private:
  absl::Status Exchange(absl::Duration wait);
  absl::Status MoveSlices(absl::Duration wait);
  void Drop(bool broken);

  const Endpoint& endpoint_;
  const absl::Duration lease_;
  const std::function<absl::Duration()> round_trip_;
  ShardedConversation sharded_;
  TransferClient transfers_;
  std::unique_ptr<ShardCalls> shards_;
  std::unique_ptr<RpcStream<v1::RunRequest, v1::RunResponse>> stream_;
  Backoff backoff_;
  bool resting_ = false;  // Whether the last Run left nothing to wait for.
  absl::Status trouble_;  // Why the last stream broke, until another has answered.
};

}  // namespace gradwire
