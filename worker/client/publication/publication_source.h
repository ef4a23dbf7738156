// Brings a follower the versions of a Publisher.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/rpc/incoming_transfer.h"
#include "common/rpc/rpc_stream.h"
#include "proto/publication.h"
#include "worker/client/publication/downloaded_version.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Not thread-safe.
class PublicationSource {
 public:
  // The arguments outlive it.
  PublicationSource(Session& session, std::span<const ModelTensor> model,
                    const FollowerOptions& options, DownloadedVersion& downloaded)
      : session_(session), model_(model), options_(options), downloaded_(downloaded) {}

  // Takes in what the server has. If that is nothing new, it waits up to `wait_seconds` for the
  // wanted version. Each byte renews `deadline`.
  absl::StatusOr<v1::Newest> Refresh(const WantedVersion& wanted, double wait_seconds,
                                     Deadline& deadline);
  // Whether `downloaded` is this source's.
  bool shown() const { return shown_; }
  // Takes its version out of `downloaded`, whose tensors point into this source.
  void Release() {
    if (std::exchange(shown_, false)) downloaded_.Drop();
  }

  // For example "receiving version 3, 12 MiB of 156". Empty if no payload is under way.
  std::string DescribeTransfer() const;

 private:
  absl::Status Ask(const WantedVersion& wanted, double wait_seconds, Deadline& deadline);
  absl::StatusOr<Whole<v1::FollowResponse>> Receive(Deadline& deadline);
  absl::Status Adopt(const v1::PublishedModel& published);
  absl::Status Take(const v1::Version& version, const SharedBytes& payload);
  // `changed` has an entry for each published tensor.
  void Show(const std::vector<bool>& changed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(downloaded_.mutex);

  Session& session_;
  const std::span<const ModelTensor> model_;
  const FollowerOptions& options_;
  DownloadedVersion& downloaded_;

  std::unique_ptr<RpcStream<v1::FollowRequest, v1::FollowResponse>> stream_;
  IncomingTransfer<v1::FollowResponse> transfer_;

  std::optional<publication::VersionLayout> layout_;
  uint32_t model_digest_ = 0;
  std::vector<TensorMatch> matches_;
  std::shared_ptr<std::string> copy_;
  // Of the copy. Its number is 0 while it has only the model's own values.
  std::optional<v1::Version> held_;
  bool shown_ = false;
};

}  // namespace gradwire::client
