#include "common/rpc/shard_calls.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/rpc/rpc_stream.h"

namespace gradwire {

TrafficKind KindOf(const v1::UseShardRequest& head) {
  if (head.has_from_leader()) return TrafficKind::kControl;
  return head.stage().first_weights() || head.download().snapshot() ? TrafficKind::kSnapshot
                                                                    : TrafficKind::kRound;
}

class ShardCalls::Shard {
 public:
  Shard(ShardCalls& calls, Endpoint endpoint, absl::Duration keepalive)
      : calls_(calls), endpoint_(std::move(endpoint)), keepalive_(keepalive) {}

  absl::StatusOr<Whole<v1::UseShardResponse>> Call(const Whole<v1::UseShardRequest>& request,
                                                   uint64_t max_bytes) {
    // Every request can be repeated, and a stream that has rested may have ended unseen.
    for (bool rested = stream_ != nullptr;; rested = false) {
      auto response = Try(request, max_bytes);
      if (response.ok()) return response;
      stream_.reset();
      download_.Interrupt();
      sizer_ = {};
      if (!rested || !Endpoint::WorthRetrying(response.status()))
        return InContext("the shard at " + endpoint_.address(), response.status());
    }
  }

 private:
  absl::StatusOr<Whole<v1::UseShardResponse>> Try(Whole<v1::UseShardRequest> request,
                                                  uint64_t max_bytes) {
    const bool reconnects = !stream_;
    if (reconnects) {
      stream_ = std::make_unique<RpcStream<v1::UseShardRequest, v1::UseShardResponse>>(
          endpoint_, keepalive_, "/gradwire.v1.ShardService/UseShard");
    }
    if (request.head.has_stage()) {
      // A push is repeated on the same stream when only the leader's has broken.
      const uint32_t digest = request.head.digest();
      const bool repeats = std::exchange(staged_digest_, digest) == digest;
      if ((reconnects || repeats) && request.bytes().size() > ChunkSizer::kLeastBytes) {
        Whole<v1::UseShardRequest> question = {request.head};
        question.head.clear_digest();
        ABSL_ASSIGN_OR_RETURN(auto answer, Exchange(std::move(question), 0));
        ResumeFrom(*answer.head.mutable_done(), request);
      }
    }
    if (request.head.has_download() && download_.received_bytes() > 0)
      *request.head.mutable_download()->mutable_partial() = download_.partial();
    return Exchange(std::move(request), max_bytes);
  }

  absl::StatusOr<Whole<v1::UseShardResponse>> Exchange(Whole<v1::UseShardRequest> request,
                                                       uint64_t max_bytes) {
    // The caller keeps the time, by the chunks that are counted.
    Deadline deadline(absl::InfiniteDuration(), [this] {
      return calls_.cancelled_ ? absl::CancelledError() : absl::OkStatus();
    });
    const TrafficKind kind = KindOf(request.head);
    bool more = false;
    const auto next = [&](auto& chunks) {
      v1::UseShardRequest chunk = chunks.Next(sizer_, SteadyNow());
      more = !chunks.done();
      return chunk;
    };
    ABSL_RETURN_IF_ERROR(stream_->Send(std::move(request), deadline, next, [&](const auto& chunk) {
      calls_.NoteChunk({Direction::kUp, kind, chunk.ByteSizeLong(), FramingBytes(chunk), more});
    }));
    auto whole = stream_->Receive(download_, max_bytes, deadline, [&](const auto& chunk) {
      const bool first = !download_.in_progress();
      calls_.NoteChunk({Direction::kDown, kind, chunk.ByteSizeLong(), FramingBytes(chunk), !first});
      if (first) sizer_.NoteDelivered(SteadyNow());
    });
    if (whole.ok() && whole->payload) download_.Forget();
    return whole;
  }

  ShardCalls& calls_;
  const Endpoint endpoint_;
  const absl::Duration keepalive_;
  std::unique_ptr<RpcStream<v1::UseShardRequest, v1::UseShardResponse>> stream_;
  std::optional<uint32_t> staged_digest_;  // Of the last slice that was sent.
  ChunkSizer sizer_;
  IncomingTransfer<v1::UseShardResponse> download_;
};

ShardCalls::ShardCalls(const Endpoint& endpoint, std::vector<std::string> servers,
                       absl::Duration keepalive)
    : servers_(std::move(servers)) {
  for (const std::string& server : servers_)
    shards_.push_back(std::make_unique<Shard>(*this, endpoint.At(server), keepalive));
}

ShardCalls::~ShardCalls() { Cancel(); }

void ShardCalls::Begin(std::vector<Whole<v1::UseShardRequest>> requests,
                       uint64_t max_response_bytes) {
  const absl::MutexLock lock(mutex_);
  cancelled_ = false;
  failure_ = absl::OkStatus();
  responses_.assign(requests.size(), {});
  for (size_t shard = 0; shard < requests.size(); ++shard) {
    if (requests[shard].head.head_case() == v1::UseShardRequest::HEAD_NOT_SET) continue;
    ++unfinished_;
    threads_.emplace_back([this, shard, max_response_bytes, request = std::move(requests[shard])] {
      auto response = shards_[shard]->Call(request, max_response_bytes);
      const absl::MutexLock done(mutex_);
      failure_.Update(response.status());
      if (response.ok()) responses_[shard] = *std::move(response);
      --unfinished_;
    });
  }
}

std::optional<absl::StatusOr<ShardCalls::Responses>> ShardCalls::Await(absl::Duration wait) {
  absl::StatusOr<Responses> outcome;
  {
    const auto over = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return unfinished_ == 0 || !failure_.ok();
    };
    const absl::MutexLock lock(mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&over), wait)) return std::nullopt;
    outcome = failure_.ok() ? absl::StatusOr<Responses>(std::exchange(responses_, {})) : failure_;
  }
  Cancel();
  return outcome;
}

void ShardCalls::Cancel() {
  cancelled_ = true;
  threads_.clear();
}

void ShardCalls::NoteChunk(const ChunkCount& count) {
  const absl::MutexLock lock(mutex_);
  counts_.push_back(count);
}

std::vector<ChunkCount> ShardCalls::TakeCounts() {
  const absl::MutexLock lock(mutex_);
  return std::exchange(counts_, {});
}

}  // namespace gradwire
