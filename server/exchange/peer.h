// How the state machines of an exchange reach a client.
#pragma once

#include "absl/status/status.h"
#include "common/rpc/chunks.h"
#include "server/ledger/result_ring.h"

namespace gradwire::server {

struct Reply {
  Whole<v1::RunResponse> message;
  uint32_t digest = 0;  // Of the payload.
  BitCounts counts = {};
  bool catch_up = false;
};

inline Reply ResultReply(const PublishedRound& round) {
  Reply reply = {{{}, round.payload}, round.digest, round.counts};
  *reply.message.head.mutable_result() = round.result;
  return reply;
}

// One client's stream. Neither call may call back into the coordinator.
class Peer {
 public:
  virtual ~Peer() = default;
  virtual void Send(Reply reply) = 0;
  // Ends the stream with an error.
  virtual void Fail(const absl::Status& status) = 0;
};

}  // namespace gradwire::server
