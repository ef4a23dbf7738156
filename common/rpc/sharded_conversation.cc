#include "common/rpc/sharded_conversation.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire {

std::optional<Whole<v1::RunRequest>> ShardedConversation::NextRequest() {
  if (std::exchange(staged_, false)) return std::exchange(request_, std::nullopt);
  if (awaits_slices()) return std::nullopt;
  std::optional<Whole<v1::RunRequest>> request = inner_.NextRequest();
  if (request && request->head.has_open()) open_ = request->head.open();
  if (!request || !striping_ || request->bytes().empty()) return request;
  request_ = std::move(request);
  return std::nullopt;
}

uint64_t ShardedConversation::max_payload_bytes() const {
  return inner_.max_payload_bytes() + (striping_ ? kMaxManifestBytes : 0);
}

absl::Status ShardedConversation::OnOpened(const v1::Opened& opened) {
  servers_.assign(opened.shards().begin(), opened.shards().end());
  striping_.reset();
  if (servers_.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Layout layout,
                        FromProto((open_.observer() ? opened.spec() : open_.spec()).layout()));
  striping_.emplace(std::move(layout), servers_.size());
  name_.set_job(open_.job());
  name_.set_generation(opened.generation());
  name_.set_exchange(RunName(open_.exchange(), opened.run()));
  name_.set_placement(opened.placement());
  return absl::OkStatus();
}

absl::Status ShardedConversation::Handle(Whole<v1::RunResponse> response, absl::Time now) {
  if (response.head.has_opened()) ABSL_RETURN_IF_ERROR(OnOpened(response.head.opened()));
  if (!striping_ || response.bytes().empty() || response.head.result().has_skip_reason())
    return inner_.Handle(std::move(response), now);
  ABSL_ASSIGN_OR_RETURN(manifest_, ParseManifest(response.bytes(), servers_.size()));
  response_ = std::move(response.head);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Whole<v1::UseShardRequest>>> ShardedConversation::SliceRequests() {
  const Striping& striping = striping_.value();
  std::vector<Whole<v1::UseShardRequest>> requests(servers_.size());
  for (Whole<v1::UseShardRequest>& request : requests) *request.head.mutable_slice() = name_;
  if (response_) {
    for (size_t shard = 0; shard < requests.size(); ++shard) {
      v1::Download& download = *requests[shard].head.mutable_download();
      download.set_snapshot(response_->has_snapshot());
      download.set_round(response_->result().round());
      download.set_digest(manifest_.digests(static_cast<int>(shard)));
    }
    return requests;
  }

  v1::RunRequest& head = request_.value().head;
  ABSL_ASSIGN_OR_RETURN(const auto tensors,
                        DecodePayload(request_.value().payload, striping.whole()));
  std::vector<std::vector<CompressedTensor>> slices = striping.SplitAll(tensors);
  manifest_.Clear();
  manifest_.set_whole_digest(head.push().digest());
  for (size_t shard = 0; shard < requests.size(); ++shard) {
    const std::vector<CompressedTensor> slice = std::move(slices[shard]);
    Whole<v1::UseShardRequest>& request = requests[shard];
    request.payload =
        Share(head.push().context_coding() ? EncodeWithContexts(slice, striping.LayoutOf(shard))
                                           : EncodePayload(slice));
    request.head.set_digest(Crc32c(request.bytes()));
    v1::Stage& stage = *request.head.mutable_stage();
    stage.set_rank(open_.rank());
    stage.set_first_weights(head.has_first_weights());
    stage.set_base_version(head.push().base_version());
    manifest_.add_digests(request.head.digest());
  }
  return requests;
}

absl::Status ShardedConversation::Complete(std::vector<Whole<v1::UseShardResponse>> responses,
                                           absl::Time now) {
  if (request_) {
    request_->payload = Share(manifest_.SerializeAsString());
    v1::RunRequest& head = request_->head;
    const uint32_t digest = Crc32c(request_->bytes());
    head.has_push() ? head.mutable_push()->set_digest(digest)
                    : head.mutable_first_weights()->set_digest(digest);
    staged_ = true;
    return absl::OkStatus();
  }
  const Striping& striping = striping_.value();
  std::vector<std::vector<CompressedTensor>> slices(responses.size());
  for (size_t shard = 0; shard < slices.size(); ++shard) {
    if (!responses[shard].payload ||
        responses[shard].head.digest() != manifest_.digests(static_cast<int>(shard)))
      return Damaged("the shard at ", servers_[shard], " sent another slice than was asked for");
    ABSL_ASSIGN_OR_RETURN(slices[shard],
                          DecodePayload(responses[shard].payload, striping.LayoutOf(shard)));
  }
  responses.clear();
  SharedBytes payload = Share(EncodeJoined(striping.JoinAll(std::move(slices)), striping.whole(),
                                           manifest_.context_coding()));
  return inner_.Handle({std::exchange(response_, std::nullopt).value(), std::move(payload)}, now);
}

void ShardedConversation::CountSlice(ChunkCount count) {
  count.of_first_weights =
      response_ && response_->has_snapshot() && response_->snapshot().version() == 0;
  inner_.Count(count);
}

void ShardedConversation::Disconnect() {
  request_.reset();
  response_.reset();
  staged_ = false;
  inner_.Disconnect();
}

}  // namespace gradwire
