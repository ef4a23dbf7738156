// One request to each shard of a job at the same time, each on a thread and a stream of its own.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "common/rpc/endpoint.h"
#include "common/rpc/transfer_client.h"
#include "gradwire/v1/shards.pb.h"

namespace gradwire {

// Not thread-safe, but one thread may go on where another has stopped.
class ShardCalls {
 public:
  using Responses = std::vector<Whole<v1::UseShardResponse>>;

  // `endpoint` gives the credentials for all `servers`.
  ShardCalls(const Endpoint& endpoint, std::vector<std::string> servers, absl::Duration keepalive);
  ~ShardCalls();

  const std::vector<std::string>& servers() const { return servers_; }
  bool running() const { return !threads_.empty(); }

  // Requires !running(). A request without a head is left out.
  void Begin(std::vector<Whole<v1::UseShardRequest>> requests, uint64_t max_response_bytes);
  // Nothing if they are still running after `wait`. The first error, which names its shard, ends
  // the others. What was transferred is kept for a repeat.
  std::optional<absl::StatusOr<Responses>> Await(absl::Duration wait);
  void Cancel();

  // The chunks that have moved since the last call.
  std::vector<ChunkCount> TakeCounts();

 private:
  class Shard;

  void NoteChunk(const ChunkCount& count);

  const std::vector<std::string> servers_;
  std::vector<std::unique_ptr<Shard>> shards_;
  std::atomic<bool> cancelled_ = false;
  absl::Mutex mutex_;
  size_t unfinished_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  Responses responses_ ABSL_GUARDED_BY(mutex_);
  std::vector<ChunkCount> counts_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;
};

TrafficKind KindOf(const v1::UseShardRequest& head);

}  // namespace gradwire
