#include "common/rpc/exchange_connection.h"

#include <algorithm>
#include <utility>

namespace gradwire {

ExchangeConnection::ExchangeConnection(const Endpoint& endpoint, Conversation& conversation,
                                       absl::Duration timeout, absl::Duration lease,
                                       std::function<absl::Duration()> round_trip)
    : endpoint_(endpoint),
      lease_(lease),
      round_trip_(std::move(round_trip)),
      sharded_(conversation),
      transfers_(sharded_, timeout, lease) {}

void ExchangeConnection::Drop(bool broken) {
  stream_.reset();
  if (shards_) shards_->Cancel();
  transfers_.Disconnect(broken);
}

void ExchangeConnection::StartWrite() {
  if (!stream_ || !stream_->can_write()) return;
  if (const auto chunk = transfers_.NextChunk(SteadyNow())) stream_->StartWrite(*chunk);
}

absl::Status ExchangeConnection::MoveSlices(absl::Duration wait) {
  if (!shards_ || shards_->servers() != sharded_.servers())
    shards_ = std::make_unique<ShardCalls>(endpoint_, sharded_.servers(), lease_);
  if (!shards_->running()) {
    ABSL_ASSIGN_OR_RETURN(auto requests, sharded_.SliceRequests());
    shards_->Begin(std::move(requests), sharded_.max_payload_bytes());
  }
  std::optional<absl::StatusOr<ShardCalls::Responses>> responses = shards_->Await(wait);
  const std::vector<ChunkCount> counts = shards_->TakeCounts();
  for (const ChunkCount& count : counts) sharded_.CountSlice(count);
  // Asking a shard again and again for what it lacks is no progress.
  transfers_.NoteSlices(std::ranges::count(counts, true, &ChunkCount::of_several), SteadyNow());
  if (!responses) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(responses->status());
  return sharded_.Complete(**std::move(responses), SteadyNow());
}

// Sends and receives at the same time, so that the server's word on an upload is heard during it.
absl::Status ExchangeConnection::Exchange(absl::Duration wait) {
  if (!stream_) {
    if (const absl::Duration pause = backoff_.until() - SteadyNow(); pause > absl::ZeroDuration()) {
      absl::SleepFor(std::min(pause, wait));
      return absl::OkStatus();
    }
    stream_ = std::make_unique<RpcStream<v1::RunRequest, v1::RunResponse>>(
        endpoint_, lease_, "/gradwire.v1.ExchangeService/Run");
  }
  StartWrite();
  if (sharded_.awaits_slices()) return MoveSlices(wait);
  ABSL_ASSIGN_OR_RETURN(std::optional<v1::RunResponse> chunk, stream_->Poll(wait));
  if (!chunk) {
    return transfers_.CheckSilence(SteadyNow(), round_trip_ ? round_trip_() : absl::ZeroDuration());
  }
  // A leader that answers an Open may yet be unable to reach its shards.
  if (sharded_.servers().empty() || chunk->has_result() || chunk->has_waiting() ||
      chunk->has_current())
    trouble_ = absl::OkStatus();
  return transfers_.OnChunk(*std::move(chunk), SteadyNow());
}

absl::Status ExchangeConnection::Run(Deadline& deadline, bool yields) {
  if (std::exchange(resting_, false)) transfers_.EndRest(SteadyNow());
  // Asking the deadline may take Python's lock, which is too slow for every chunk.
  absl::Time next_check = SteadyNow() + deadline.Slice();
  while (!transfers_.done()) {
    const uint64_t progress = transfers_.progress();
    absl::Status status = Exchange(next_check - SteadyNow());
    if (transfers_.progress() != progress) {
      deadline.Renew();
      backoff_ = {};
    }
    if (!status.ok()) {
      const bool retry = Endpoint::WorthRetrying(status);
      Drop(retry);
      if (!retry) return status;
      trouble_ = status;
      backoff_.NoteFailure();
    }
    if (yields && stalemate()) return absl::OkStatus();
    if (transfers_.done() || SteadyNow() < next_check) continue;
    if (!deadline.Continue()) return deadline.ended();
    next_check = SteadyNow() + deadline.Slice();
  }
  backoff_ = {};
  resting_ = true;
  return absl::OkStatus();
}

std::string ExchangeConnection::Describe() const {
  if (!trouble_.ok())
    return absl::StrCat("reconnecting to ", endpoint_.address(), ": ", trouble_.message());
  if (sharded_.awaits_slices()) return "moving slices to or from the shards";
  if (std::string transfer = transfers_.DescribeTransfer(); !transfer.empty()) return transfer;
  const std::string awaited = transfers_.Awaited(SteadyNow());
  return "waiting for " + (awaited.empty() ? "the server at " + endpoint_.address() : awaited);
}

std::string ExchangeConnection::ExplainTimeout() const {
  if (const std::string awaited = transfers_.Awaited(SteadyNow()); !awaited.empty()) {
    return ", waiting for " + awaited;
  }
  const std::string transfer = transfers_.DescribeTransfer();
  absl::Status cause = trouble_;
  cause.Update(absl::UnavailableError(transfer.empty() ? "it did not answer"
                                                       : "it stopped while " + transfer));
  return absl::StrCat(", for the link or the server is down: ", endpoint_.Explain(cause).message());
}

}  // namespace gradwire
