// The vectors of a model on a Device. The device does whatever touches every entry, so that a
// sparse round moves only its own entries to and from the host. Selection is always exact.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "worker/client/device/device_link.h"

namespace gradwire::client {

class DeviceVectors final : public Vectors {
 public:
  // `layout` outlives it.
  DeviceVectors(const Layout& layout, std::unique_ptr<Device> device)
      : layout_(layout), link_(layout, std::move(device)), hashes_(layout.size()) {}

  bool sharded() const { return link_.geometry().sharded; }
  // It must not be used afterwards.
  std::unique_ptr<Device> TakeDevice() { return link_.TakeDevice(); }
  // Has each process of a sharded site take its parts from its own checkpoint.
  void Restore(Places places, Vector vector);

  // The device has the model, so the slots' values are not used.
  absl::Status Bind(std::span<const Slot> model) override;
  bool Has(size_t tensor, Vector vector) const override;
  void Create(Places places, Vector vector) override;
  void Clear(Places places, Vector vector) override;
  void Add(Vector to, std::span<const CompressedTensor> tensors, double factor) override {
    Write(Operation::kAdd, to, tensors, factor);
  }
  void Accumulate(Places places, Vector to, float decay, Term addend) override;
  std::vector<CompressedTensor> Select(
      Places places, std::optional<Term> addend, const Compressor& compressor,
      absl::FunctionRef<RoundSettings(size_t tensor)> settings) override;
  void Put(Vector to, std::span<const CompressedTensor> tensors) override {
    Write(Operation::kPut, to, tensors, 1);
  }
  void Copy(Places places, Vector to, Vector from) override;
  void SetAnchor(AnchorTerms anchor) override;
  absl::Status Publish() override;
  void Apply(std::span<const CompressedTensor> result) override;
  uint32_t BaseChecksum() override;
  absl::Status Check(Places places, double limit) override;
  std::vector<size_t> Edited(Places places) override;
  std::vector<double> SquaredNorms(Places places, Vector vector) override;
  void Read(Places places, Vector vector,
            absl::FunctionRef<void(size_t tensor, const Update&)> visit) override;
  DenseForm Stretch(size_t tensor, Vector vector, size_t begin, size_t count) override;

 private:
  void Write(Operation operation, Vector to, std::span<const CompressedTensor> tensors,
             double factor);
  // Infinite where a value is not finite. They are by tensor of the layout.
  std::vector<double> Peaks(Places places, Vector vector);

  const Layout& layout_;
  DeviceLink link_;
  // Which tensors each stored vector has. A piece has the vector while one of its tensors does.
  std::map<std::string_view, std::vector<bool>> written_;
  std::vector<std::optional<uint32_t>> hashes_;  // The HashOf the published weights, where known.
};

}  // namespace gradwire::client
