// The ModelStore for a model in this process's memory. It is the reference for DeviceStore.
#pragma once

#include "worker/client/exchange/model_anchor.h"
#include "worker/client/exchange/model_mirror.h"
#include "worker/client/exchange/model_store.h"
#include "worker/client/exchange/update_encoder.h"

namespace gradwire::client {

class HostStore final : public ModelStore {
 public:
  // `spec` outlives it.
  HostStore(const ExchangeSpec& spec, const v1::Join& join)
      : layout_(spec.layout), encoder_(spec, join), anchor_(*this, layout_, mirror_, encoder_) {}

  const ModelMirror& mirror() const { return mirror_; }
  const UpdateEncoder& encoder() const { return encoder_; }
  ModelAnchor& anchor() { return anchor_; }
  // Leaves this store empty.
  absl::Status MoveTo(ModelStore& other);

  absl::Status CheckFits(Model model) const override {
    return CheckFitsLayout(layout_, ViewsOf(model));
  }

  bool has_weights() const override { return mirror_.weights().has_value(); }
  absl::Status Publish(Model model) override;
  std::unique_ptr<Writer> Write(Model model, ModelState state) override {
    return std::make_unique<ModelMirror::Writer>(mirror_, *this, layout_, model, state);
  }
  uint32_t Checksum() override { return weights().Checksum(); }
  uint32_t BaseChecksum() override { return weights().BaseChecksum(); }
  std::string EncodeWeights() override { return weights().Encode(); }
  bool Contradicts(uint32_t checksum) override { return checksum != Checksum(); }
  void ReadWeights(std::span<const WeightBlocks::Stretch> stretches, std::string& out) override {
    weights().AppendBytes(stretches, out);
  }

  absl::StatusOr<Weights> CopyWeights() override { return weights(); }
  double SquaredWeights(std::span<const size_t> tensors) override;
  CompressedTensor ReadModel(Model model, size_t tensor) override {
    return Replacement(model[tensor].values, HeldAs(layout_[tensor].dtype));
  }
  void Revert(Model model, size_t tensor) override {
    anchor_.CopyTensor(tensor, model[tensor].values);
  }

  std::vector<size_t> Edited(Model model, std::span<const size_t> tensors) override;
  bool EditedThroughout(Model model, size_t tensor, size_t parts) override;
  double SquaredChange(Model model, size_t tensor) override {
    return weights().ChangeOf(tensor, model[tensor].values).SquaredNorm();
  }

  absl::StatusOr<SharedBytes> Compress(Model model, uint64_t round, const StepOptions& options,
                                       ModelState& state) override;
  absl::Status TakeBack(const SharedBytes& payload, bool skipped) override {
    return encoder_.TakeBack(payload, skipped);
  }
  void ForgetUnsent() override { encoder_.SetState(encoder_.EmptyState()); }
  void ForgetUnsent(size_t tensor) override { encoder_.state().Clear(tensor); }
  double SquaredResidual() override;
  void MarkWeights() override { marked_ = mirror_.weights(); }
  void ClearWhereChanged() override;

  bool trains(size_t tensor) const override { return anchor_.trains(tensor); }
  void NoteTrained(size_t tensor) override { anchor_.NoteTrained(tensor); }
  absl::Status TakeSteps(Model model, float residual_decay, int threads) override {
    return anchor_.TakeSteps(model, residual_decay, threads);
  }
  uint64_t BufferBytes(Model model) override { return anchor_.BufferBytes(model); }
  SharedBytes EncodeResidual(Model model, Sparsity sparsity, bool with_buffers,
                             int threads) override {
    return anchor_.Encode(model, sparsity, with_buffers, threads);
  }
  absl::Status MoveAnchor(const SharedBytes& push, AnchorShares shares) override {
    push_ = push;
    return anchor_.Move(push, shares);
  }
  AnchorShares shares() const override { return anchor_.shares(); }
  void WriteAnchor(Model model, int threads) override { anchor_.CopyTo(model, threads); }
  void WriteUntrained(Model model) override;

  std::shared_ptr<const CompressorState> Unsent() override {
    return {std::shared_ptr<void>(), &encoder_.state()};
  }
  void Load(std::optional<Weights> weights, CompressorState unsent) override;

 private:
  Weights& weights() { return mirror_.weights().value(); }

  const Layout& layout_;
  UpdateEncoder encoder_;
  ModelMirror mirror_;
  ModelAnchor anchor_;
  SharedBytes push_;  // The anchor's.
  std::optional<Weights> marked_;
};

}  // namespace gradwire::client
