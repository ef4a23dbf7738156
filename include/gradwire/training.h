// One worker's copy of a model that an optimizer trains: all that the LibTorch and PyTorch
// optimizers do, apart from handling tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/exchange.h"

namespace gradwire {

// Rounds that run behind training, with settings that gradwire chooses; see docs/auto.md.
struct Auto {
  // Sends at least this many times fewer bytes than float32 at every step, each way, and gives the
  // same bits in every run. A step then waits when a result is more than one round late. Without
  // it, the bytes follow the link.
  std::optional<double> ratio = std::nullopt;
  // Without a ratio, a step waits only when a result is this many steps late.
  int max_lag_steps = 256;
};

absl::Status Validate(const Auto& recipe);

// What Auto chose for a round.
struct RoundPlan {
  uint64_t steps = 0;
  double density = 0;
  int value_bits = 0;
  double residual_share = 0;  // Of what is unsent, the share that stays in the model.
  double residual_decay = 0;  // What it is multiplied by in the round.
  Coding coding = Coding::kGolomb;
};

// What becomes of the model's tensors that the optimizer does not hold.
enum class Frozen : uint8_t {
  kShared,  // They go to the server once, and later whenever they change.
  kLocal,   // They are never sent, stored or written. Ranks compare their checksums when they join.
};

struct TrainingOptions {
  Compressor compressor = Stc(0.0025);
  // Without these, the usual ones for the compressor; see RecipeFor.
  std::optional<Compressor> downlink = std::nullopt;
  std::optional<Aggregation> aggregation = std::nullopt;
  int local_steps = 1;  // Optimizer steps in a round.
  // Nesterov momentum on the server; see Recipe.
  double outer_rate = 1;
  double outer_momentum = 0;
  std::string name = "model";  // Of the exchange. Each model of a job needs its own.
  // Lets each round run during the next round's steps; see Exchange::StepAhead.
  bool overlap = false;
  // Lets gradwire take the steps of plain SGD itself, straight from the gradients, which is faster.
  // For models that only the optimizer changes; see docs/compression.md.
  bool fused = false;
  // A recipe refuses the compressors, `aggregation`, the outer step and `fused`, and always
  // overlaps. With a `local_steps` of 1, it chooses the steps of a round.
  std::optional<Auto> recipe = std::nullopt;
  Frozen frozen = Frozen::kShared;
  // These two go with explicit settings and with a recipe.
  double guard = 0;  // See Recipe.
  // By default Golomb coding, and under Auto whichever pays on the link.
  std::optional<Coding> coding = std::nullopt;
};

// The momentum of the user's optimizer.
struct OptimizerMomentum {
  bool present = false;
  // Its decay, if it is plain SGD momentum that all parameter groups share.
  std::optional<double> plain = std::nullopt;
  bool of_sgd = false;  // Whether the optimizer is SGD, with momentum or without.
};

// The recipe for `options`. dgc takes over plain momentum, because it must mask it; the optimizer's
// own is then to be turned off. Momentum in both the compressor and the optimizer is refused.
absl::StatusOr<Recipe> ChooseRecipe(const TrainingOptions& options, OptimizerMomentum momentum);

namespace client {
class AutoRounds;
}

// Not thread-safe.
class Replica {
 public:
  // Makes no request; Sync does.
  static absl::StatusOr<std::unique_ptr<Replica>> Create(Group& group, Layout layout,
                                                         const TrainingOptions& options,
                                                         OptimizerMomentum momentum,
                                                         std::vector<FrozenTensor> frozen = {});
  ~Replica();

  // Whether the optimizer is to step without its momentum.
  bool replaces_momentum() const { return replaces_momentum_; }

  // See Exchange::Sync. Local steps since the last round stay in the model, unless they come from
  // a state that a later process of this rank has gone on from. Under Auto they move to the
  // residual, as in a round, and a step whose wait failed is completed as if it had not.
  absl::Status Sync(std::span<Slot> model);

  // Call after each step of the optimizer. Every `local_steps` calls it runs a round and gives its
  // outcome, or with overlap that of the round before. A non-finite update is discarded, all ranks
  // skip the round, and this one gets an error. Under Auto a round runs whenever one is due, and
  // goes ahead without such an update. A parameter that has changed without a gradient is shared
  // too.
  absl::StatusOr<std::optional<RoundOutcome>> AfterStep(std::span<Slot> model, uint64_t examples,
                                                        int threads = 1);
  // Call before the optimizer's first step. If the model has changed since the first Sync, as by
  // loading pretrained weights, and the job has finished no round, it starts from this model.
  absl::Status BeforeFirstStep(std::span<Slot> model);
  // Whether a plain SGD step can be left to AfterStep, which is then given these slots with their
  // gradients.
  bool CanFuse(std::span<const Slot> model) const { return fused_ && exchange_->CanFuse(model); }
  bool fused() const { return fused_; }
  uint64_t steps_since_round() const { return steps_; }
  // Whether the next AfterStep runs a round.
  bool round_is_due() const;
  // Whether it may touch the model. If not, the slots' values can be left empty for AfterLocalStep,
  // which saves copying them from a device.
  bool needs_model() const;
  absl::Status AfterLocalStep(std::span<const Slot> model, uint64_t examples);

  // Shares the steps since the last round, waits until every rank has called it, and leaves the
  // published weights in the model. Training may go on afterwards.
  absl::Status Finish(std::span<Slot> model, int threads = 1);
  // The latest choice of Auto, if it has made one.
  std::optional<RoundPlan> plan() const;

  Exchange& exchange() { return *exchange_; }

  // See Exchange. The weights that local steps have changed are the caller's to save.
  std::string SaveState() const;
  absl::Status LoadState(std::string_view state, OtherJob other_job);

 private:
  friend client::ExchangeAccess;

  Replica(std::unique_ptr<Exchange> exchange, const TrainingOptions& options,
          bool replaces_momentum, std::function<void(std::string_view)> on_choice = nullptr);
  absl::Status CountStep(std::span<const Slot> model, uint64_t examples);
  // Gives the slots the gradients and rates of all the steps since the last round.
  void DescribeSteps(std::span<Slot> model) const;
  // Adds the parameters that have changed without a gradient to those, and says if there are any.
  absl::StatusOr<bool> NoteEdits(std::span<const Slot> model);
  void ForgetSteps();
  absl::StatusOr<std::optional<RoundOutcome>> RunRound(std::span<Slot> model, int threads,
                                                       bool last);

  std::unique_ptr<Exchange> exchange_;
  std::unique_ptr<client::AutoRounds> auto_rounds_;  // Null without Auto.
  uint64_t local_steps_;
  bool overlap_;
  bool fused_;
  Coding coding_;
  bool replaces_momentum_;

  // Since the last round.
  uint64_t steps_ = 0;
  uint64_t examples_ = 0;
  std::vector<std::optional<double>> rates_;  // Summed over the steps that had a gradient.
};

}  // namespace gradwire
