#include "worker/client/exchange/device_weights.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/codec/payload.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire::client {
namespace {

// The terms that these entries have in their tensor's HashOf.
uint32_t HashOfEntries(std::span<const uint32_t> indices, TensorView values) {
  const size_t width = ByteWidth(values.dtype) / sizeof(uint32_t);
  const auto* words = static_cast<const uint32_t*>(values.data);
  uint32_t sum = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    for (size_t word = 0; word < width; ++word)
      sum += kernels::HashWord(words[i * width + word], indices[i] * width + word);
  }
  return sum;
}

}  // namespace

void DeviceWeights::Reset(bool present) {
  present_ = present;
  checksum_.reset();
  hashes_.assign(layout_.size(), std::nullopt);
}

void DeviceWeights::Put(size_t tensor, TensorView values) {
  vectors_.Put(tensor, Vector::kPublished, values);
  hashes_[tensor] = HashOf(values);
}

absl::Status DeviceWeights::Replace(std::string_view snapshot) {
  ABSL_ASSIGN_OR_RETURN(const auto tensors, DecodeWeights(layout_, snapshot));
  checksum_.reset();
  for (size_t i = 0; i < layout_.size(); ++i) {
    Tensor values(layout_[i].size(), HeldAs(layout_[i].dtype));
    Expand(tensors[i], values.mutable_view());
    Put(i, values.view());
  }
  return absl::OkStatus();
}

// The host adds a sparse result to the entries that it has read, so their hash stays known.
void DeviceWeights::Apply(std::span<const CompressedTensor> result) {
  checksum_.reset();
  std::vector<std::pair<size_t, Entries>> sparse;
  for (size_t i = 0; i < result.size(); ++i) {
    if (result[i].replaces) {
      Tensor values = result[i].kept != 0 ? vectors_.Read(i, Vector::kPublished)
                                          : Tensor(layout_[i].size(), HeldAs(layout_[i].dtype));
      ApplyTo(result[i], values.mutable_view());
      Put(i, values.view());
    } else if (std::holds_alternative<DenseForm>(result[i].form)) {
      vectors_.Add(i, Vector::kPublished, result[i], 1);
      hashes_[i].reset();
    } else if (!result[i].absent()) {
      sparse.emplace_back(i, EntriesOf(result[i], HeldAs(layout_[i].dtype)));
    }
  }
  std::erase_if(sparse, [](const auto& step) { return step.second.values.size() == 0; });
  for (const auto& [i, step] : sparse)
    vectors_.Order(i, operation::ReadAt{Vector::kPublished, step.indices.value()});
  std::vector<Entries> answers = vectors_.Run();
  for (size_t n = 0; n < sparse.size(); ++n) {
    auto& [i, step] = sparse[n];
    Tensor& values = answers.at(n).values;
    const uint32_t before = HashOfEntries(step.indices.value(), values.view());
    AddTo({values.size(), DenseForm{step.values.view(), nullptr}}, 1, values.mutable_view());
    if (std::optional<uint32_t>& hash = hashes_[i])
      *hash += HashOfEntries(step.indices.value(), values.view()) - before;
    vectors_.Order(
        i, operation::Put{Vector::kPublished, {std::move(step.indices), std::move(values)}});
  }
  vectors_.Run();
}

Tensor DeviceWeights::ReadAndHash(size_t tensor) {
  Tensor values = vectors_.Read(tensor, Vector::kPublished);
  hashes_[tensor] = HashOf(values.view());
  return values;
}

uint32_t DeviceWeights::Checksum() {
  if (checksum_) return *checksum_;
  uint32_t crc = 0;
  for (size_t i = 0; i < layout_.size(); ++i)
    crc = kernels::ExtendCrc32c(crc, ReadAndHash(i).view().bytes());
  return checksum_.emplace(crc);
}

uint32_t DeviceWeights::BaseChecksum() {
  std::vector<uint32_t> hashes;
  for (size_t i = 0; i < layout_.size(); ++i) {
    if (!hashes_[i]) ReadAndHash(i);
    hashes.push_back(hashes_[i].value());
  }
  return BaseChecksumOf(hashes);
}

std::string DeviceWeights::Encode() {
  std::string payload = StartPayload();
  for (size_t i = 0; i < layout_.size(); ++i)
    AppendRecord(WeightsRecord(ReadAndHash(i).view()), payload);
  return payload;
}

void DeviceWeights::AppendBytes(std::span<const WeightBlocks::Stretch> stretches,
                                std::string& out) {
  for (const auto& [tensor, begin, count] : stretches)
    vectors_.Order(tensor, operation::Read{Vector::kPublished, begin, count});
  for (const Entries& stretch : vectors_.Run()) out.append(stretch.values.view().bytes());
}

absl::StatusOr<Weights> DeviceWeights::Copy() {
  std::vector<Tensor> tensors;
  tensors.reserve(layout_.size());
  for (size_t i = 0; i < layout_.size(); ++i) tensors.push_back(ReadAndHash(i));
  return Weights::FromTensors(std::move(tensors));
}

}  // namespace gradwire::client
