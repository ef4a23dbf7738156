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

void ErrorFeedback::Accumulate(const CompressedTensor& update, Factors factors) {
  const auto* sparse = std::get_if<SparseForm>(&update.form);
  changes_ = sparse != nullptr && factors.decay == 1 ? sparse->indices.size() : size_;
  if (!BlockMaxima::SaveTime(size_, changes_)) block_maxima_.reset();
  if (factors.decay != 1) {
    for (float& entry : residual_) entry = Decayed(entry, factors.decay);
  }
  Add(update, factors.rate);
}

Signal ErrorFeedback::SignalFor(size_t k, int threads) {
  if (compressor_.sample_fraction != 1 || !BlockMaxima::SaveTime(size_, changes_ + k)) {
    block_maxima_.reset();
  } else if (!block_maxima_) {
    block_maxima_.emplace(residual_);
  }
  return {.size = size_,
          .residual = residual_,
          .threads = threads,
          .block_maxima = block_maxima_ ? &*block_maxima_ : nullptr};
}

CompressedTensor ErrorFeedback::Select(const RoundSettings& round) {
  const Signal signal = SignalFor(EntriesToKeep(size_, round.density), round.threads);
  return method_->compress(signal, compressor_, round);
}

SparseForm ErrorFeedback::LargestWith(const CompressedTensor& update, Factors factors, size_t k) {
  const auto largest = [&](ErrorFeedback& feedback) {
    feedback.Accumulate(update, factors);
    return SelectExactly(feedback.SignalFor(k, 1), k, 0);
  };
  const auto* sparse = std::get_if<SparseForm>(&update.form);
  if (sparse == nullptr || factors.decay != 1) {
    ErrorFeedback trial = *this;
    return largest(trial);
  }
  std::vector<float> before(sparse->indices.size());
  for (size_t i = 0; i < before.size() && !residual_.empty(); ++i)
    before[i] = residual_[sparse->indices[i]];
  SparseForm entries = largest(*this);
  for (size_t i = 0; i < before.size(); ++i) residual_[sparse->indices[i]] = before[i];
  if (block_maxima_) block_maxima_->Refresh(residual_, sparse->indices);
  return entries;
}

void ErrorFeedback::Add(const CompressedTensor& tensor, double factor) {
  if (method_->sends_signs() || tensor.absent()) return;
  if (residual_.empty()) residual_ = ZerosInHugePages<float>(size_);
  AddTo(tensor, factor, MutableView(residual_));
  const auto* sparse = std::get_if<SparseForm>(&tensor.form);
  if (sparse == nullptr) block_maxima_.reset();
  if (block_maxima_) block_maxima_->Refresh(residual_, sparse->indices);
}

void ErrorFeedback::set_residual(std::vector<float> residual) {
  residual_ = std::move(residual);
  block_maxima_.reset();
}

}  // namespace gradwire
