// The vectors of a model in this process's memory. It fuses its passes over them, and writes only
// those entries of the model that it knows to differ.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "common/round/anchor.h"
#include "common/round/vectors.h"
#include "common/round/weights.h"

namespace gradwire {

class HostVectors final : public Vectors {
 public:
  // `layout` outlives it. If it `rewinds`, accumulating a change puts the published weights back
  // while both are cached. That pays where results are sparse, and the anchor has no terms.
  HostVectors(const Layout& layout, bool rewinds)
      : layout_(layout), rewinds_(rewinds), behind_(layout.size()) {}

  const std::optional<Weights>& weights() const { return weights_; }
  void DropWeights() { weights_.reset(); }
  const AnchorTerms& anchor() const { return anchor_; }
  // Requires weights, and lasts until a vector changes.
  Anchor AnchorOf(size_t tensor) const;
  // Of a float32 vector. Empty if it does not have the tensor.
  std::span<const float> Floats(size_t tensor, Vector vector) const;
  // See Exchange::CanFuse. `turn` chooses the part that is compared.
  bool CanFuse(std::span<const Slot> model, uint64_t turn) const;

  absl::Status Bind(std::span<const Slot> model) override;
  void UseThreads(int threads) override { threads_ = threads; }
  bool Has(size_t tensor, Vector vector) const override { return Find(tensor, vector).size > 0; }
  void Create(Places places, Vector vector) override;
  void Clear(Places places, Vector vector) override;
  void Add(Vector to, std::span<const CompressedTensor> tensors, double factor) override;
  void Accumulate(Places places, Vector to, float decay, Term addend) override;
  std::vector<CompressedTensor> Select(
      Places places, std::optional<Term> addend, const Compressor& compressor,
      absl::FunctionRef<RoundSettings(size_t tensor)> settings) override;
  void Put(Vector to, std::span<const CompressedTensor> tensors) override;
  void Copy(Places places, Vector to, Vector from) override;
  void SetAnchor(AnchorTerms anchor) override { anchor_ = std::move(anchor); }
  absl::Status Publish() override;
  void Apply(std::span<const CompressedTensor> result) override;
  uint32_t BaseChecksum() override { return weights_.value().BaseChecksum(); }
  absl::Status Check(Places places, double limit) override;
  std::vector<size_t> Edited(Places places) override;
  std::vector<double> SquaredNorms(Places places, Vector vector) override;
  void Read(Places places, Vector vector,
            absl::FunctionRef<void(size_t tensor, const Update&)> visit) override;
  DenseForm Stretch(size_t tensor, Vector vector, size_t begin, size_t count) override {
    return {Find(tensor, vector).Slice(begin, count), nullptr};
  }

 private:
  absl::Status CheckFits(std::span<const Slot> model) const;
  // Empty for a part that has never been written.
  TensorView Find(size_t tensor, Vector vector) const;
  MutableTensorView Writable(size_t tensor, Vector vector);
  std::span<float> WritableFloats(size_t tensor, Vector vector);
  // The change from the published weights.
  Update DepartureOf(size_t tensor) const;
  // For kChange, that is the departure too. Reading the result may rewind the model.
  Update Consume(size_t tensor, Term term);
  void WritePublished(size_t tensor);

  const Layout& layout_;
  const bool rewinds_;
  int threads_ = 1;
  std::optional<Weights> weights_;
  std::map<std::string_view, std::vector<Tensor>> stored_;
  AnchorTerms anchor_;

  // Since Bind.
  std::span<const Slot> model_;
  std::optional<bool> disjoint_;
  // The entries in which each tensor of the model differs from its published values, if known.
  std::vector<std::optional<std::vector<uint32_t>>> behind_;
};

}  // namespace gradwire
