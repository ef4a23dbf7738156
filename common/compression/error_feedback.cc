#include "common/compression/error_feedback.h"

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/tensor/huge_pages.h"
#include "common/tensor/kernels.h"

namespace gradwire {

ErrorFeedback::ErrorFeedback(const Compressor& compressor, size_t size)
    : compressor_(compressor), method_(FindMethod(compressor.method)), size_(size) {}

absl::StatusOr<CompressedTensor> ErrorFeedback::Compress(const Update& update,
                                                         const RoundSettings& round) {
  if (update.size() != size_) {
    return Invalid("the update has ", update.size(), " entries, expected ", size_);
  }
  // Signs change no state, so the pass that packs them can also be the check.
  if (method_->sends_signs()) {
    uint32_t peak_bits = 0;
    CompressedTensor signs =
        method_->compress({size_, &update, {}, round.threads, &peak_bits}, compressor_, round);
    if (peak_bits < kernels::MagnitudeBits(kMaxUpdateMagnitude)) return signs;
  }
  ABSL_RETURN_IF_ERROR(update.Check(kMaxUpdateMagnitude, round.threads));
  return CompressChecked(update, round);
}

CompressedTensor ErrorFeedback::CompressChecked(const Update& update, const RoundSettings& round) {
  block_maxima_.reset();
  if (method_->sparse() && residual_.empty()) residual_ = ZerosInHugePages<float>(size_);
  CompressedTensor sent =
      method_->compress({size_, &update, residual_, round.threads}, compressor_, round);
  if (method_->sparse()) {
    Add(sent, -1);
  } else {
    residual_ = std::vector<float>();
  }
  return sent;
}

CompressedTensor ErrorFeedback::CompressChecked(const CompressedTensor& update,
                                                const RoundSettings& round) {
  const auto* sparse = std::get_if<SparseForm>(&update.form);
  const bool few_change =
      sparse != nullptr && compressor_.sample_fraction == 1 &&
      BlockMaxima::SaveTime(size_, sparse->indices.size() + EntriesToKeep(size_, round.density));
  if (!few_change) block_maxima_.reset();
  Add(update, 1);
  if (few_change && !block_maxima_) block_maxima_.emplace(residual_);
  return CompressResidual(round);
}

CompressedTensor ErrorFeedback::CompressResidual(const RoundSettings& round) {
  const Signal signal = {.size = size_,
                         .residual = residual_,
                         .threads = round.threads,
                         .block_maxima = block_maxima_ ? &*block_maxima_ : nullptr};
  CompressedTensor sent = method_->compress(signal, compressor_, round);
  Add(sent, -1);
  return sent;
}

SparseForm ErrorFeedback::LargestWith(const CompressedTensor& update, size_t k) {
  const auto* sparse = std::get_if<SparseForm>(&update.form);
  if (sparse == nullptr) {
    ErrorFeedback trial = *this;
    trial.Add(update, 1);
    return SelectExactly({.size = size_, .residual = trial.mutable_residual()}, k, 0);
  }
  const bool few_change = BlockMaxima::SaveTime(size_, sparse->indices.size() + k);
  if (!few_change) block_maxima_.reset();
  std::vector<float> before(sparse->indices.size());
  for (size_t i = 0; i < before.size() && !residual_.empty(); ++i)
    before[i] = residual_[sparse->indices[i]];
  Add(update, 1);
  if (few_change && !block_maxima_) block_maxima_.emplace(residual_);
  SparseForm largest = block_maxima_ ? block_maxima_->Select(residual_, k, 0)
                                     : SelectExactly({.size = size_, .residual = residual_}, k, 0);
  for (size_t i = 0; i < before.size(); ++i) residual_[sparse->indices[i]] = before[i];
  if (block_maxima_) block_maxima_->Refresh(residual_, sparse->indices);
  return largest;
}

void ErrorFeedback::Add(const CompressedTensor& tensor, double factor) {
  if (method_->sends_signs() || tensor.absent()) return;
  if (residual_.empty()) residual_ = ZerosInHugePages<float>(size_);
  AddTo(tensor, factor, MutableView(residual_));
  const auto* sparse = std::get_if<SparseForm>(&tensor.form);
  if (sparse == nullptr) block_maxima_.reset();
  if (block_maxima_) block_maxima_->Refresh(residual_, sparse->indices);
}

std::span<float> ErrorFeedback::mutable_residual() {
  block_maxima_.reset();
  if (residual_.empty()) residual_ = ZerosInHugePages<float>(size_);
  return residual_;
}

void ErrorFeedback::set_residual(std::vector<float> residual) {
  residual_ = std::move(residual);
  block_maxima_.reset();
}

}  // namespace gradwire
