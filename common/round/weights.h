// The published weights of an exchange. The server and every worker hold a copy, and change it only
// through this class with the same payloads, which is why all copies have the same bits.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/compressed_tensor.h"
#include "common/compression/update.h"
#include "gradwire/tensor.h"

namespace gradwire {

class Weights {
 public:
  // Copies a model's tensors. They must fit the layout. Refuses non-finite values.
  static absl::StatusOr<Weights> FromModel(const Layout& layout,
                                           std::span<const MutableTensorView> model);
  // Reads what Encode wrote.
  static absl::StatusOr<Weights> Decode(const Layout& layout, std::string_view payload);
  static Weights FromRecords(const Layout& layout, std::span<const CompressedTensor> records);
  // Takes tensors of the types that weights are held in. Refuses non-finite values.
  static absl::StatusOr<Weights> FromTensors(std::vector<Tensor> tensors);

  // Takes in a round's decoded result.
  void Apply(std::span<const CompressedTensor> result);

  // Removes the entries of `result` that would carry a weight beyond the range of its type, and
  // returns their number.
  size_t DropOverflows(const Layout& layout, std::span<CompressedTensor> result) const;

  // The change that training has made to a model's tensor.
  Update ChangeOf(size_t index, TensorView values) const;

  // Whether `values` have this tensor's type, and its bits in one of 64 parts, which `turn`
  // chooses.
  bool Resembles(size_t index, TensorView values, uint64_t turn) const;

  // A dense payload; see WeightsRecord.
  std::string Encode() const;
  // The CRC32C of the tensors' bytes, in order.
  uint32_t Checksum() const;
  // The checksum by which a push names its base; docs/protocol.md defines it. Sparse results keep
  // it up to date in time that follows their entries.
  uint32_t BaseChecksum();

  // See HeldAs.
  TensorView tensor(size_t index) const { return tensors_[index].view(); }

 private:
  Weights() = default;

  std::vector<Tensor> tensors_;
  std::vector<double> bounds_;                   // No magnitude in a tensor is above its bound.
  std::vector<std::optional<uint32_t>> hashes_;  // Each tensor's HashOf, where it is known.
};

// As bfloat16 if that is exact, as it is for a bfloat16 tensor that has not trained yet. Otherwise
// it points into `weights`.
CompressedTensor WeightsRecord(TensorView weights);
// The records of what Weights::Encode wrote, of which none is absent.
absl::StatusOr<std::vector<CompressedTensor>> DecodeWeights(const Layout& layout,
                                                            std::string_view payload);

// Weights::BaseChecksum is BaseChecksumOf the HashOf each tensor.
uint32_t HashOf(TensorView weights);
// The term in that of the entries that start at `begin`, which is the start of a 32-bit word.
uint32_t HashOfPart(TensorView part, size_t begin);
uint32_t BaseChecksumOf(std::span<const uint32_t> hashes);

// A reduce exchange has no weights. Its base checksum starts at 0, and takes in each result's
// digest.
uint32_t ChainChecksum(uint32_t before, uint32_t digest);

}  // namespace gradwire
