// All that a participant holds or touches that is as large as the model: the model itself, the
// published weights, and the residual and momentum, which together are what is "unsent".
// A HostStore computes on them in this process's memory, and a DeviceStore where the model lies.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/payload.h"
#include "common/round/auto_rule.h"
#include "common/round/compressor_state.h"
#include "common/round/sparsity.h"
#include "common/round/weight_blocks.h"
#include "common/round/weights.h"
#include "gradwire/exchange.h"

namespace gradwire::client {

// How the user's model stands to the published weights.
enum class ModelState : uint8_t {
  kUnknown,     // It is to be overwritten.
  kPublished,   // It equals them, so only the entries that change need writing.
  kLocalSteps,  // It has changes that are still to be pushed, and keeps them and its buffers.
  kAnchored,    // WriteAnchor is about to write it.
};

// Slots must have passed CheckFits. Not thread-safe.
class ModelStore {
 public:
  using Model = std::span<const Slot>;

  // Changes the published weights, and the model with them.
  class Writer {
   public:
    virtual ~Writer() = default;
    virtual void Apply(std::span<const CompressedTensor> result) = 0;
    virtual absl::Status Replace(std::string_view snapshot) = 0;
    // Finishes the model, and returns its state.
    virtual ModelState Finish() = 0;
  };

  virtual ~ModelStore() = default;
  // From now on, rounds write none of these tensors of the model, and take no steps from them.
  void LeaveAlone(std::vector<bool> tensors) { left_alone_ = std::move(tensors); }
  bool leaves_alone(size_t tensor) const {
    return tensor < left_alone_.size() && left_alone_[tensor];
  }

  virtual absl::Status CheckFits(Model model) const = 0;

  virtual bool has_weights() const = 0;
  // Makes the model the published weights. An error changes nothing.
  virtual absl::Status Publish(Model model) = 0;
  virtual std::unique_ptr<Writer> Write(Model model, ModelState state) = 0;
  // See Weights.
  virtual uint32_t Checksum() = 0;
  virtual uint32_t BaseChecksum() = 0;
  virtual std::string EncodeWeights() = 0;
  // Whether the weights are known to have another Checksum.
  virtual bool Contradicts(uint32_t checksum) = 0;
  // Appends the bytes of these weights, in the types that they are held in.
  virtual void ReadWeights(std::span<const WeightBlocks::Stretch> stretches, std::string& out) = 0;
  virtual absl::StatusOr<Weights> CopyWeights() = 0;
  virtual double SquaredWeights(std::span<const size_t> tensors) = 0;
  // A replacement with the model's values.
  virtual CompressedTensor ReadModel(Model model, size_t tensor) = 0;
  // Gives one tensor of the model the values of its anchor.
  virtual void Revert(Model model, size_t tensor) = 0;

  // Those of `tensors` in which the model differs from its anchor.
  virtual std::vector<size_t> Edited(Model model, std::span<const size_t> tensors) = 0;
  // Whether an edited tensor differs in each of `parts` interleaved parts.
  virtual bool EditedThroughout(Model model, size_t tensor, size_t parts) = 0;
  // Of the model's difference from the published weights, for a tensor that does not train.
  virtual double SquaredChange(Model model, size_t tensor) = 0;

  // Compresses the model's change under explicit settings; see UpdateEncoder for this and the next.
  // `state` becomes the model's.
  virtual absl::StatusOr<SharedBytes> Compress(Model model, uint64_t round,
                                               const StepOptions& options, ModelState& state) = 0;
  virtual absl::Status TakeBack(const SharedBytes& payload, bool skipped) = 0;
  virtual void ForgetUnsent() = 0;
  virtual void ForgetUnsent(size_t tensor) = 0;
  virtual double SquaredResidual() = 0;
  // ClearWhereChanged zeroes what is unsent wherever the weights have changed since MarkWeights.
  virtual void MarkWeights() = 0;
  virtual void ClearWhereChanged() = 0;

  // Under an automatic rule; see ModelAnchor.
  virtual bool trains(size_t tensor) const = 0;
  virtual void NoteTrained(size_t tensor) = 0;
  virtual absl::Status TakeSteps(Model model, float residual_decay, int threads) = 0;
  virtual uint64_t BufferBytes(Model model) = 0;
  virtual SharedBytes EncodeResidual(Model model, Sparsity sparsity, bool with_buffers,
                                     int threads) = 0;
  virtual absl::Status MoveAnchor(const SharedBytes& push, AnchorShares shares) = 0;
  virtual AnchorShares shares() const = 0;
  virtual void WriteAnchor(Model model, int threads) = 0;
  // Gives the parameters that do not train their published values.
  virtual void WriteUntrained(Model model) = 0;

  // For checkpoints. The pointer may be valid only until the next call.
  virtual std::shared_ptr<const CompressorState> Unsent() = 0;
  virtual void Load(std::optional<Weights> weights, CompressorState unsent) = 0;

 private:
  std::vector<bool> left_alone_;
};

}  // namespace gradwire::client
