// The ModelStore for a model on a Device. The device does whatever touches every entry, and the
// host quantises and encodes the chosen ones, with the same code and result as for a HostStore.
// Selection is always exact. Slots give only `present` and `rate`.
#pragma once

#include "worker/client/exchange/device_weights.h"
#include "worker/client/exchange/model_store.h"

namespace gradwire::client {

class DeviceStore final : public ModelStore {
 public:
  // `spec` is that of a weights exchange, and outlives it.
  DeviceStore(const ExchangeSpec& spec, int world_size, std::unique_ptr<Device> device);

  bool sharded() const { return vectors_.sharded(); }
  // It must not be used afterwards.
  std::unique_ptr<Device> TakeDevice() { return vectors_.TakeDevice(); }
  // Load for a checkpoint that the shards hold. Without `trained`, it leaves out what is unsent.
  void Restore(std::optional<std::vector<bool>> trained);

  absl::Status CheckFits(Model model) const override;

  bool has_weights() const override { return weights_.present(); }
  absl::Status Publish(Model model) override;
  std::unique_ptr<Writer> Write(Model model, ModelState state) override;
  uint32_t Checksum() override { return weights_.Checksum(); }
  uint32_t BaseChecksum() override { return weights_.BaseChecksum(); }
  std::string EncodeWeights() override { return weights_.Encode(); }
  // It would take all weights to the host. The server still checks the base of every push.
  bool Contradicts(uint32_t /*checksum*/) override { return false; }
  void ReadWeights(std::span<const WeightBlocks::Stretch> stretches, std::string& out) override {
    weights_.AppendBytes(stretches, out);
  }

  absl::StatusOr<Weights> CopyWeights() override { return weights_.Copy(); }
  double SquaredWeights(std::span<const size_t> tensors) override;
  CompressedTensor ReadModel(Model model, size_t tensor) override;
  void Revert(Model /*model*/, size_t tensor) override {
    Copy({&tensor, 1}, Vector::kModel, Vector::kAnchor);
  }

  std::vector<size_t> Edited(Model model, std::span<const size_t> tensors) override;
  bool EditedThroughout(Model model, size_t tensor, size_t parts) override;
  double SquaredChange(Model model, size_t tensor) override;

  absl::StatusOr<SharedBytes> Compress(Model model, uint64_t round, const StepOptions& options,
                                       ModelState& state) override;
  absl::Status TakeBack(const SharedBytes& payload, bool skipped) override;
  void ForgetUnsent() override;
  void ForgetUnsent(size_t tensor) override;
  double SquaredResidual() override;
  void MarkWeights() override { Copy(all_, Vector::kSpare, Vector::kPublished); }
  void ClearWhereChanged() override;

  bool trains(size_t tensor) const override { return trains_[tensor]; }
  void NoteTrained(size_t tensor) override {
    trains_[tensor] = is_parameter(tensor) && layout_[tensor].size() > 0;
  }
  absl::Status TakeSteps(Model model, float residual_decay, int threads) override;
  uint64_t BufferBytes(Model model) override;
  SharedBytes EncodeResidual(Model model, Sparsity sparsity, bool with_buffers,
                             int threads) override;
  absl::Status MoveAnchor(const SharedBytes& push, AnchorShares shares) override;
  AnchorShares shares() const override { return shares_; }
  void WriteAnchor(Model model, int threads) override;
  void WriteUntrained(Model model) override;

  std::shared_ptr<const CompressorState> Unsent() override;
  void Load(std::optional<Weights> weights, CompressorState unsent) override;

 private:
  class DeviceWriter;

  bool is_parameter(size_t tensor) const { return layout_[tensor].role == Role::kParameter; }
  template <typename Predicate>
  std::vector<size_t> Where(Predicate holds) const {
    std::vector<size_t> tensors = all_;
    std::erase_if(tensors, [&](size_t tensor) { return !holds(tensor); });
    return tensors;
  }
  void Copy(std::span<const size_t> tensors, Vector to, Vector from);
  // An error IsBadUpdate. Otherwise it says for each tensor of the layout whether it has changed.
  absl::StatusOr<std::vector<bool>> CheckChanges(std::span<const size_t> tensors);
  std::vector<size_t> ChangedBuffers();
  double ClipFactorOf(Model model, std::span<const size_t> parameters);
  // Takes the largest entries out of these residuals. The other tensors of the result are absent.
  std::vector<CompressedTensor> CompressResiduals(std::span<const size_t> tensors,
                                                  RoundSettings round);
  CompressedTensor CompressWhole(size_t tensor, const RoundSettings& round);
  CompressedTensor CompressBufferAt(size_t tensor, bool changed);

  const Layout& layout_;
  const Compressor& compressor_;
  const int world_size_;
  std::vector<size_t> all_;
  DeviceVectors vectors_;
  DeviceWeights weights_;
  std::vector<bool> trains_;
  AnchorShares shares_;
};

}  // namespace gradwire::client
