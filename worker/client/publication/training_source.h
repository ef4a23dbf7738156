// Brings a follower the published weights of a training job, as an observer of its exchange.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/round/weights.h"
#include "common/rpc/exchange_connection.h"
#include "gradwire/exchange.h"
#include "worker/client/publication/downloaded_version.h"
#include "worker/client/session/session.h"

namespace gradwire::client {

// Not thread-safe.
class TrainingSource : private Conversation {
 public:
  // The arguments outlive it.
  TrainingSource(Session& session, std::span<const ModelTensor> model,
                 const FollowerOptions& options, DownloadedVersion& downloaded);

  // Takes in the rounds that have finished, and says whether the exchange has weights yet.
  absl::StatusOr<bool> Refresh(Deadline& deadline);
  std::string Describe() const { return connection_.Describe(); }

 private:
  bool done() const override { return !fetch_due_ && !awaiting_reply_; }
  std::optional<Whole<v1::RunRequest>> NextRequest() override;
  uint64_t max_payload_bytes() const override { return MaxPayloadBytes(spec_.layout); }
  absl::Status Handle(Whole<v1::RunResponse> response, absl::Time now) override;
  void Disconnect() override;
  void Count(const ChunkCount& count) override;

  absl::Status Adopt(const v1::ExchangeSpec& given);
  absl::Status TakeSnapshot(const Whole<v1::RunResponse>& response);
  absl::Status ApplyResults(const v1::Current& current);
  void DropWeights();

  Session& session_;
  const std::span<const ModelTensor> model_;
  const FollowerOptions& options_;
  DownloadedVersion& downloaded_;
  const uint64_t incarnation_;
  ExchangeConnection connection_;

  ExchangeSpec spec_;
  std::vector<TensorMatch> places_;  // One for each tensor of the layout.
  std::optional<Weights> weights_;
  uint64_t version_ = 0;
  uint32_t checksum_ = 0;
  // They are applied together, when the checksum that they lead to is known.
  std::vector<SharedBytes> results_;

  uint32_t run_ = 0;
  bool opened_ = false;
  bool fetch_due_ = false;
  bool awaiting_reply_ = false;
};

}  // namespace gradwire::client
