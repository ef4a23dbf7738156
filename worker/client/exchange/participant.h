// A worker's part in one exchange. It takes updates from the model's store to the
// round client, and results back. All that it applies, it applies on the caller's thread and at a
// point that the caller's calls decide, so the timing of the network changes no bit. The
// exception is Auto without a ratio, which asks landed().
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "worker/client/exchange/device_store.h"
#include "worker/client/exchange/host_store.h"
#include "worker/client/exchange/loaded_tensors.h"
#include "worker/client/exchange/missed_rounds.h"
#include "worker/client/exchange/transport.h"
#include "worker/client/exchange/weights_supplier.h"
#include "worker/client/session/call_scope.h"

namespace gradwire::client {

// What a participant works with. The references outlive it.
struct ParticipantContext {
  v1::Join join;  // With the rank and generation that the server gave.
  Meter& meter;
  const BufferPool& buffers;
  absl::Duration timeout;
  MakeTransport make_transport;
  // Without this, the first weights go whole, before the first round.
  std::function<std::unique_ptr<Supplier>(const v1::Open&, ReadPiece)> make_supplier = nullptr;
  // As in Open.
  std::optional<uint32_t> run = std::nullopt;
  Clock clock = SteadyNow;
};

// What Step takes besides StepOptions.
struct StepFacts {
  bool last = false;     // No step follows.
  bool neutral = false;  // As in Push.
};

// How far a rank has come with finishing.
enum class Finishing : uint8_t {
  kTraining,
  kPushed,     // Its last push is in flight,
  kShared,     // or has been counted,
  kAllShared,  // as has that of every other rank.
};

// A round under an automatic rule.
struct TurnPlan {
  v1::Push head;  // With its examples and pace, and whether it is last or idle.
  Sparsity sparsity = {};
  bool with_buffers = false;
  float residual_decay = 1;
  AnchorShares shares = {};
  int threads = 1;
};

absl::Status ExamplesInVote();

// The calls are Exchange's, which has their contracts. Not thread-safe.
class Participant {
 public:
  struct Synced {
    std::optional<RoundOutcome> outcome;  // Of a round that it finished.
    bool kept_local_steps = false;
  };

  // Requires a valid spec with a layout.
  Participant(const ParticipantContext& context, const std::string& exchange, ExchangeSpec spec);

  // Takes the model for the published weights, if there are none yet. It makes no request.
  absl::Status PublishOwn(std::span<const Slot> slots);
  // As in Open. By default it is the checksum of those weights.
  uint64_t fingerprint() const { return client_.open().fingerprint(); }
  void set_fingerprint(uint64_t fingerprint) {
    client_.mutable_open().set_fingerprint(fingerprint);
  }
  const v1::Open& open() const { return client_.open(); }

  // With kLocalSteps, the model keeps what it has beyond the published weights, unless that has
  // been pushed by a later process of this rank.
  absl::StatusOr<Synced> Sync(std::span<Slot> slots, ModelState state = ModelState::kUnknown);
  absl::StatusOr<RoundOutcome> Step(std::span<Slot> slots, const StepOptions& options,
                                    StepFacts facts = {});
  absl::StatusOr<std::optional<RoundOutcome>> StepAhead(std::span<Slot> slots,
                                                        const StepOptions& options,
                                                        StepFacts facts = {});
  absl::StatusOr<RoundOutcome> Skip(std::span<Slot> slots, const std::string& reason);
  // If no round has begun and other weights have been loaded, makes the next Sync offer the model
  // as the job's first weights. Says whether it did.
  absl::StatusOr<bool> OfferFirstWeights(std::span<const Slot> slots);
  // Takes part in a round as a rank that has shared its last step.
  absl::Status Idle(std::span<Slot> slots);
  absl::Status AwaitTurn(std::span<Slot> slots, uint64_t until_round);
  // Waits until every rank has an update for the next round, and says whether one has asked to skip
  // it. A rank that has pushed counts as having one, so a rank that is restarted can always ask
  // again.
  absl::StatusOr<bool> OthersSkip();
  // The error with which a round that is running ahead has failed, if it has.
  absl::Status Poll() { return transport_->Poll(); }
  // Refuses a model of another layout, and any call after a final error.
  absl::Status Accept(std::span<const Slot> slots);
  bool CanFuse(std::span<const Slot> slots) const;

  // The number of results that have been applied.
  uint64_t version() const { return version_; }
  bool ahead() const { return ahead_; }
  bool unfinished() const;
  bool job_finished() const { return !ahead_ && last_round_ == version_; }
  void CountOptimizerStep() {
    meter_.CountOptimizerStep();
    loaded_.CountStep();
  }
  int world_size() const { return world_size_; }
  bool samples_ranks() const { return samples_ranks_; }
  bool awaits_all() const { return awaits_all_; }
  Finishing finishing() const { return finishing_; }
  void ResumeTraining() { finishing_ = Finishing::kTraining; }
  const ExchangeSpec& spec() const { return spec_; }
  bool failed() const { return !diverged_.ok(); }
  absl::Time now() const { return client_.now(); }
  uint64_t rollbacks() const { return rollbacks_; }
  uint64_t followed_rollbacks() const { return followed_rollbacks_; }

  // See LoadedTensors.
  const LoadedTensors& loaded() const { return loaded_; }
  void HoldLoaded(size_t tensor, bool rewound);
  void ReleaseNonFinite(std::span<const Slot> slots);
  // Whether loaded values have turned into an ordinary change since the last call.
  bool TakeDeclined() { return std::exchange(declined_, false); }

  // Moves the weights and what is unsent to that device, which has the model from now on. It is for
  // a weights exchange, once.
  absl::Status UseDevice(std::unique_ptr<Device> device);
  // Null if there is none. The participant must not be used afterwards.
  std::unique_ptr<Device> TakeDevice() { return device_ ? device_->TakeDevice() : nullptr; }
  ModelStore& store() { return device_ ? static_cast<ModelStore&>(*device_) : host_; }
  // These are empty after UseDevice.
  ModelAnchor& anchor() { return host_.anchor(); }
  const std::optional<Weights>& weights() const { return host_.mirror().weights(); }
  std::span<const float> residual(size_t tensor) const {
    return host_.encoder().state().feedback.at(tensor).residual();
  }

  // Under an automatic rule, these take the place of Sync and Step.
  //
  // Whether AwaitRound would return at once.
  bool landed() const { return !ahead_ || transport_->done(); }
  // Waits for that, but for no longer than `longest`.
  absl::Status Linger(absl::Duration longest) { return transport_->Linger(longest); }
  // Waits for that, unless a rank that holds up the round is waiting for something else.
  absl::Status AwaitLanding();
  // Waits for the round in flight, and applies nothing.
  absl::StatusOr<std::optional<RoundCost>> AwaitRound();
  // Follows AwaitRound. Moves the model's steps to the residual, applies the round, starts the next
  // and leaves the model at its anchor. An error that IsBadUpdate has done all that, with the steps
  // discarded.
  absl::StatusOr<std::optional<RoundOutcome>> Turn(std::span<Slot> slots, const TurnPlan& plan);
  // The same without a next round. It catches up, unless `answer_only`.
  absl::Status Land(std::span<Slot> slots, bool answer_only);
  // Overwrites the model with the published weights, when no round is in flight.
  void DropAnchor(std::span<Slot> slots);
  // The first Sync, and that after LoadState. It says whether the model's steps are still to be
  // shared. With `repeatable`, a rank that was further on before a restart takes the same way
  // again.
  absl::StatusOr<bool> Rejoin(std::span<Slot> slots, bool has_steps, bool repeatable);
  bool joined() const { return provenance_ == Provenance::kServer; }

  // In participant_state.cc.
  std::string SaveState();
  // With `any_recipe`, another job's state may be of other explicit settings.
  absl::Status LoadState(std::string_view bytes, OtherJob other_job, bool any_recipe = false);
  // Whether the state was saved in this participant's run.
  absl::StatusOr<bool> IsOwnRun(std::string_view bytes) const;
  // For a state that is not loaded, because the worker has been training. Says so if it is of
  // another run.
  absl::Status PassOverState(std::string_view bytes);

 private:
  // Where this worker's version and weights come from.
  enum class Provenance : uint8_t {
    kOwn,         // It has only its own weights.
    kOtherJob,    // It has the weights of another job, which are to be this one's first.
    kCheckpoint,  // It has an earlier process's state, which may be out of date.
    kServer,
  };

  // What LoadState brought, until Sync has made it good.
  struct Restored {
    std::optional<OutgoingPush> push;
    bool ahead = false;
    bool checked = false;    // Whether the server has said how far this rank has come,
    bool overtaken = false;  // and whether a later process of it has pushed since.
    // Under an automatic rule: `push` was made for another job, and goes back to the residual;
    bool unsent = false;
    // and the model's steps are not this rank's to share, or start from other weights.
    bool foreign = false;
  };

  // Spans one of the public calls.
  struct Call {
    explicit Call(Participant& participant)
        : scope(participant.meter_, participant.buffers_), timer(participant.meter_) {}
    CallScope scope;
    CodecTimer timer;
  };

  bool holds_weights() const { return spec_.kind == ExchangeKind::kWeights; }
  absl::Status CheckCanStep() const;
  absl::Status MeetServer(Call& call, bool repeatable = false);
  // Compresses once. `state` becomes the model's.
  absl::StatusOr<OutgoingPush> Compress(std::span<Slot> slots, const StepOptions& options,
                                        StepFacts facts, ModelState& state);
  OutgoingPush EmptyPush(std::optional<std::string> skip_reason = std::nullopt);
  void NameBase(v1::Push& head);
  void Submit(OutgoingPush push, bool keep_payload = true);
  void RunAhead();
  void Fetch(uint64_t await_turn_until = 0);

  absl::Status Wait(Call& call);
  // Waits for the client's tasks, applies what has arrived, and settles the push if there was one.
  absl::StatusOr<std::optional<RoundOutcome>> CompleteRound(Call& call, std::span<Slot> slots,
                                                            ModelState& state);
  absl::Status Absorb(const Whole<v1::RunResponse>& arrival, ModelStore::Writer& writer);
  absl::Status AbsorbAggregate(const Whole<v1::RunResponse>& arrival, std::span<Slot> slots);
  absl::Status Settle(const AnsweredPush& answer);
  void MeasureResidual();
  // Tells the store what to leave alone: the loaded tensors, and the buffers while they are kept.
  void UpdateLeftAlone();
  void KeepBuffers(bool keep);
  void DropLoaded();
  void ReleaseDeclined(std::span<const Slot> slots);

  // In participant_oversight.cc.
  absl::Status WatchForMisses(const RoundOutcome& outcome, absl::Duration waited);
  void HeedGuard(const v1::Result& result, std::span<Slot> slots, ModelState& state);
  void LeaveAbandonedRounds();

  // In participant_auto.cc.
  absl::Status PushResidual(std::span<const Slot> slots, const TurnPlan& plan);
  absl::Status LandInto(Call& call, std::span<Slot> slots, ModelState state);

  // In participant_supply.cc.
  bool sharded() const { return device_ && device_->sharded(); }
  // Whether first weights go in pieces, which spares a sharded site gathering them.
  bool promises() const;
  absl::Status SupplyIfLacking();

  const ExchangeSpec spec_;
  const bool samples_ranks_;
  const int world_size_;
  const bool awaits_all_;
  const decltype(ParticipantContext::make_supplier) make_supplier_;
  Meter& meter_;
  const BufferPool& buffers_;
  HostStore host_;
  std::unique_ptr<DeviceStore> device_;
  RoundClient client_;
  const std::unique_ptr<Transport> transport_;

  Provenance provenance_ = Provenance::kOwn;
  Restored restored_;
  uint64_t version_ = 0;
  std::optional<uint32_t> chain_checksum_;  // In a reduce exchange, if it is known.
  uint64_t rollbacks_ = 0;                  // As of version_.
  uint64_t sequence_ = 0;
  uint64_t pushed_round_ = 0;
  uint64_t earlier_rounds_ = 0;  // Under other jobs, which count towards warm-up.
  // A reduce exchange that was restored repeats the rounds up to this one, which had its pushes
  // already.
  uint64_t repeats_until_ = 0;
  bool ahead_ = false;
  std::optional<OutgoingPush> queued_;  // By StepAhead, while the round before is unfinished.
  absl::Status diverged_;
  std::optional<uint64_t> last_round_;  // The latest that is known to have been every rank's last.
  Finishing finishing_ = Finishing::kTraining;

  MissedRounds missed_rounds_;
  uint64_t clipped_pushes_ = 0;
  bool set_aside_ = false;
  absl::Time next_measure_ = absl::InfinitePast();

  LoadedTensors loaded_;
  bool declined_ = false;
  // With overlap, a result's buffers are a round older than the model's own.
  bool keeps_buffers_ = false;
  uint64_t followed_rollbacks_ = 0;

  std::unique_ptr<Supplier> supplier_;
  bool supply_broke_off_ = false;  // A sharded site's, which has no thread to try again.
};

}  // namespace gradwire::client
