// One of a job's exchanges, as a worker takes part in it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradwire/compression.h"
#include "gradwire/group.h"
#include "gradwire/tensor.h"

namespace gradwire {

// One of the caller's tensors. A round reads it and then overwrites it.
struct Slot {
  MutableTensorView values;
  // False for "no gradient". After a reduce round, whether any contributor had one.
  bool present = true;
  // The learning rate that went into the update. signsgd steps by it, and clipping divides it out.
  double rate = 1;
  // For a weights exchange that CanFuse: `values` have not been stepped, and the update is
  // -rate * gradient.
  std::optional<TensorView> gradient = std::nullopt;
};

struct StepOptions {
  // This worker's weight in the mean. All workers give it, or none, and a vote refuses it.
  std::optional<uint64_t> examples = std::nullopt;
  // If the round is skipped, leaves residual and momentum exactly as they were, at the cost of a
  // copy of them. Otherwise the update stays in the residual and is sent later.
  bool undo_if_skipped = false;
  int threads = 1;  // For compressing large tensors. The bytes do not depend on it.
  // For a reduce exchange: a checksum of the model that the aggregates are applied to. A rank that
  // gives another than the rest gets an error, and is not counted.
  std::optional<uint32_t> model_checksum = std::nullopt;
  // Of the push. The result is context-coded if any push of the round is.
  Coding coding = Coding::kGolomb;
  // Without `examples`, its weight under Aggregation::kWeightedMean.
  uint64_t weight = 1;
};

struct RoundOutcome {
  uint64_t round = 0;
  // False if the round closed without this worker's push, which is then back in its residual.
  bool counted = false;
  int contributors = 0;
  // Set if some rank asked to skip the round, so that it changed nothing.
  std::optional<std::string> skip_reason = std::nullopt;
  // Whether the guard found the push over its limit, and whether it left the push out.
  bool clipped = false;
  bool set_aside = false;
};

// What to do with saved state that comes from another job, or an earlier run of this one.
enum class OtherJob : uint8_t {
  kRefuse,
  // Keeps residual, momentum and warm-up, and offers the saved weights as the first ones.
  kCarryOver,
};

namespace client {
struct ExchangeAccess;
class Participant;
}  // namespace client

// Calls take one slot for each tensor of the layout.
//
// In a weights exchange the slots are the model's weights. A step sends the change since the last
// call, and every call that succeeds leaves the published weights in them. In a reduce exchange a
// step sends the slots and leaves the aggregate in them, unless the round is skipped.
//
// A call that is refused for its arguments changes nothing. One that times out or is interrupted
// may leave its round unfinished(); Sync then finishes it. Not thread-safe.
class Exchange {
 public:
  // Makes no request; Sync does. It takes part in the exchange's latest run.
  static absl::StatusOr<std::unique_ptr<Exchange>> Create(Group& group, const std::string& name,
                                                          ExchangeSpec spec);
  ~Exchange();

  // Opens the exchange, finishes any unfinished round and catches up. Call it before the first
  // step. A new weights exchange takes its first weights from rank 0, if that rank is there.
  absl::Status Sync(std::span<Slot> slots);

  absl::StatusOr<RoundOutcome> Step(std::span<Slot> slots, const StepOptions& options = {});
  // Step for a weights exchange, without waiting for the round: an I/O thread runs it while the
  // caller computes its next update, from weights that are then one round old. Gives the outcome of
  // the round before, if one was running. Sync finishes the last.
  absl::StatusOr<std::optional<RoundOutcome>> StepAhead(std::span<Slot> slots,
                                                        const StepOptions& options = {});
  // Takes part in a round by asking all ranks to skip it.
  absl::StatusOr<RoundOutcome> Skip(std::span<Slot> slots, const std::string& reason);
  // With partial participation, waits until this worker is sampled or `until_round` is finished.
  // Otherwise it returns at once.
  absl::Status AwaitTurn(std::span<Slot> slots, uint64_t until_round);

  // Whether the next step may take the slots' gradients. They must be for float32 or float64
  // weights that nothing else has changed, of which it checks another 64th in each round.
  bool CanFuse(std::span<const Slot> slots) const;

  // The number of finished rounds that this worker knows of.
  uint64_t round() const;
  bool unfinished() const;
  // Whether StepAhead has left a round running.
  bool ahead() const;
  // Whether round() ended with every rank in Replica::Finish.
  bool job_finished() const;
  const ExchangeSpec& spec() const;
  // What has not been sent yet. Empty if nothing ever stayed behind.
  std::span<const float> residual(size_t tensor) const;
  // The SHA-256 of the published weights' bytes, in the order of the layout.
  std::string WeightsSha256() const;

  // Published weights, residual, momentum, warm-up, and any unfinished round.
  std::string SaveState() const;
  // Call Sync next, which leaves a round running if StepAhead had when the state was saved. Another
  // rank's state gives its weights and round, but not its residual.
  absl::Status LoadState(std::string_view state, OtherJob other_job);

 private:
  friend client::ExchangeAccess;

  Exchange(std::shared_ptr<client::Session> session,
           std::unique_ptr<client::Participant> participant);

  std::shared_ptr<client::Session> session_;
  std::unique_ptr<client::Participant> participant_;
};

}  // namespace gradwire
