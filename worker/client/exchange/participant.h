// The worker's side of the exchange protocol, as a state machine that does no I/O. The caller gives
// it a task, then passes messages between it and the server until it is done().
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/round/uplink.h"
#include "common/round/weights.h"
#include "common/rpc/chunks.h"
#include "gradwire/compression.h"
#include "gradwire/exchange.h"
#include "gradwire/v1/exchange.pb.h"
#include "gradwire/v1/jobs.pb.h"
#include "worker/client/session/meter.h"

namespace gradwire::client {

// Not thread-safe.
class Participant {
 public:
  // `join` has the rank and generation that the server gave. Requires a valid spec.
  Participant(const v1::Join& join, const std::string& exchange, ExchangeSpec spec, Meter& meter);

  // Tasks. An error changes nothing.
  // Gets up to date. `model` gives the first weights, unless state was loaded.
  absl::Status Sync(std::span<const MutableTensorView> model);
  // Compresses once; the same bytes are sent however often the stream breaks. `layout` is for an
  // exchange that has none.
  absl::Status Push(std::span<const Slot> slots, const StepOptions& options,
                    const Layout& layout = {});
  // Push in two halves, between which the last round can finish. A push that is not submitted must
  // be taken back.
  absl::StatusOr<Whole<v1::Push>> Compress(std::span<const Slot> slots, const StepOptions& options);
  absl::Status Submit(Whole<v1::Push> push);
  void TakeBack(const Whole<v1::Push>& push);
  absl::Status Skip(const std::string& reason, const Layout& layout = {});
  // Gets up to date once this worker is sampled, or the exchange has finished `until` rounds.
  absl::Status AwaitTurn(uint64_t until);

  bool done() const { return opened_ && !pending_ && !fetch_until_; }
  // The message to send now, if it is this side's turn.
  std::optional<Whole<v1::RunRequest>> NextRequest();
  // Sees a response's head before its payload has arrived. A push that it shows to be counted is
  // freed, so that a dense push and its result are never both in memory. If the stream then breaks,
  // the result is fetched instead.
  void Preview(const v1::RunResponse& head);
  // After an error, start a new stream.
  absl::Status Handle(const Whole<v1::RunResponse>& response);
  // The stream is gone, and the next request opens a new one.
  void Disconnect();
  // Gives up the unfinished round of a stateless exchange.
  void Abandon();

  // Whether a push awaits its result.
  bool pushing() const { return pending_.has_value(); }
  // Whether the next result or snapshot is catching up, rather than a round or the first weights.
  bool catching_up() const { return !pending_ && fetch_until_; }
  uint64_t version() const { return version_; }
  const ExchangeSpec& spec() const { return spec_; }
  // The exchange's, or else the last push's.
  const Layout& layout() const { return spec_.layout.empty() ? round_layout_ : spec_.layout; }
  const std::optional<Weights>& weights() const { return weights_; }
  const Uplink& uplink() const { return uplink_; }
  const RoundOutcome& outcome() const { return outcome_; }
  // See Exchange.
  bool CanFuse(std::span<const Slot> slots) const;
  // Overwrites the model with the published weights, if there are any. Compress has often done most
  // of that; call ForgetModel if the model may have changed since.
  void WriteModel(std::span<const MutableTensorView> model);
  void ForgetModel() { model_lacks_.reset(); }
  // The last round's aggregate, in a reduce exchange.
  std::vector<CompressedTensor> TakeAggregate() { return std::exchange(aggregate_, {}); }

  // In participant_state.cc. After LoadState, Sync.
  std::string SaveState() const;
  absl::Status LoadState(std::string_view bytes, OtherJob other_job);

 private:
  // How this worker's version and weights relate to the server's.
  enum class Standing : uint8_t {
    kNew,          // It has only its own weights.
    kCarriedOver,  // It has the weights of another job, which are to be this one's first.
    kRestored,     // It has an earlier process's state, which may be out of date.
    kInStep,
  };

  struct PendingPush {
    v1::Push head;
    SharedBytes payload;
    BitCounts counts;
    std::optional<v1::Result> counted = std::nullopt;  // Set by Preview, in place of the payload.
  };

  bool holds_weights() const { return spec_.kind == ExchangeKind::kWeights; }
  absl::Status CheckReady() const;
  absl::Status Hold(v1::Push head, SharedBytes payload);
  absl::Status OnOpened(const v1::Opened& opened);
  absl::Status OnResult(const v1::Result& result, const SharedBytes& payload);
  absl::Status Apply(const v1::Result& result, const SharedBytes& payload);
  absl::Status SettlePush(const v1::Result& result);
  absl::Status CheckWeights(uint32_t checksum);

  v1::Open open_;
  ExchangeSpec spec_;
  int world_size_;
  Meter& meter_;

  Standing standing_ = Standing::kNew;
  uint64_t version_ = 0;
  uint64_t pushed_round_ = 0;
  uint64_t earlier_rounds_ = 0;
  std::optional<Weights> weights_;
  Uplink uplink_;
  std::optional<CompressorState>
      undo_;  // The uplink's state before the last push, if that asked for it.
  Layout round_layout_;
  absl::Status diverged_;

  // The task.
  std::optional<PendingPush> pending_;
  std::optional<uint64_t> fetch_until_;
  RoundOutcome outcome_;
  std::vector<CompressedTensor> aggregate_;
  // Set while the model differs from the published weights by this result at most.
  std::optional<std::vector<CompressedTensor>> model_lacks_;

  // The stream.
  bool opened_ = false;
  bool awaiting_reply_ = false;
  bool weights_wanted_ = false;
};

}  // namespace gradwire::client
