// The client's side of an exchange's transfers, as a state machine that does no I/O. It cuts
// requests into chunks and joins responses, resumes both on a new stream, and knows whether
// anything is moving.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/rpc/incoming_transfer.h"
#include "common/rpc/silence.h"
#include "common/rpc/traffic.h"

namespace gradwire {

struct ChunkCount {
  Direction direction;
  TrafficKind kind;
  size_t bytes;          // In all,
  size_t framing_bytes;  // and the FramingBytes among them.
  // Whether it is part of a payload that takes several.
  bool of_several;
  // Whether it is part of a snapshot of version 0.
  bool of_first_weights = false;
};

// What a client says to an exchange, in whole messages.
class Conversation {
 public:
  virtual ~Conversation() = default;

  // Whether there is nothing to send or to wait for.
  virtual bool done() const = 0;
  // The message to send now, if it is this side's turn. A stream's first is an Open.
  virtual std::optional<Whole<v1::RunRequest>> NextRequest() = 0;
  virtual uint64_t max_payload_bytes() const = 0;
  // Sees a response's head before its payload has arrived.
  virtual void Preview(const v1::RunResponse& /*head*/, absl::Time /*now*/) {}
  // After an error, the stream is to be dropped.
  virtual absl::Status Handle(Whole<v1::RunResponse> response, absl::Time now) = 0;
  // The stream is gone.
  virtual void Disconnect() = 0;

  virtual void Count(const ChunkCount& /*count*/) {}
  // A stream that had worked has broken.
  virtual void CountReconnect() {}
};

// Not thread-safe.
class TransferClient {
 public:
  // `timeout` is the caller's, which a black hole must not outlast, and `lease` the server's.
  TransferClient(Conversation& conversation, absl::Duration timeout, absl::Duration lease);

  bool done() const { return conversation_.done(); }
  std::optional<v1::RunRequest> NextChunk(absl::Time now);
  absl::Status OnChunk(v1::RunResponse chunk, absl::Time now);
  // An error if the stream has carried nothing for too long, given a round trip that is known from
  // elsewhere.
  absl::Status CheckSilence(absl::Time now, absl::Duration round_trip = absl::ZeroDuration());
  // The time in which nothing was asked, as when the worker computes, is no silence of the link.
  void EndRest(absl::Time now) { heard_ = now; }
  // The stream has rested while `chunks` of slices moved on others.
  void NoteSlices(size_t chunks, absl::Time now) {
    progress_ += chunks;
    heard_ = now;
  }
  // The stream is gone. `broken` says that this side did not choose so.
  void Disconnect(bool broken);

  // Changes whenever a byte of ours, or of a rank that we wait for, has moved.
  uint64_t progress() const { return progress_; }
  // Who holds up the answer. Empty unless the server has the whole request and has said so lately.
  std::string Awaited(absl::Time now) const;
  // As in the last Waiting for this answer.
  bool stalemate() const { return stalemate_ && !awaited_.empty(); }
  // For example "receiving the weights, 12 MB of 100 MB". Empty if no payload is under way.
  std::string DescribeTransfer() const;

 private:
  void Hear(absl::Time now);
  void OnWaiting(const v1::Waiting& waiting, absl::Time now);
  absl::Status OnOpened(const v1::Opened& opened);

  Conversation& conversation_;
  SilenceLimit silence_;
  const absl::Duration waiting_interval_;
  IncomingTransfer<v1::RunResponse> download_;
  uint64_t progress_ = 0;

  // The stream.
  bool answered_ = false;
  absl::Time heard_;
  std::string awaited_;
  bool stalemate_ = false;
  v1::Partial servers_partial_;
  ChunkSizer sizer_;
  struct Upload {
    Splitter<v1::RunRequest> chunks;
    TrafficKind kind;
    uint64_t total_bytes;
    uint64_t confirmed_bytes;
  };
  std::optional<Upload> upload_;  // Until the server has all of it.
};

}  // namespace gradwire
