#include "common/compression/error_feedback.h"

#include "absl/status/status_macros.h"
#include "common/io/errors.h"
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
  if (compressor_.method == Method::kSignSgd) {
    uint32_t peak_bits = 0;
    CompressedTensor signs =
        method_->compress({size_, &update, {}, round.threads, &peak_bits}, compressor_, round);
    if (peak_bits < kernels::MagnitudeBits(kMaxUpdateMagnitude)) return signs;
  }
  ABSL_RETURN_IF_ERROR(update.Check(kMaxUpdateMagnitude, round.threads));
  return CompressChecked(&update, round);
}

CompressedTensor ErrorFeedback::CompressChecked(const Update* update, const RoundSettings& round) {
  if (method_->sparse) residual_.resize(size_);
  CompressedTensor sent =
      method_->compress({size_, update, residual_, round.threads}, compressor_, round);
  if (method_->sparse) {
    Add(sent, -1);
  } else {
    residual_ = std::vector<float>();
  }
  return sent;
}

void ErrorFeedback::Add(const CompressedTensor& tensor, double factor) {
  if (compressor_.method == Method::kSignSgd || tensor.absent()) return;
  residual_.resize(size_);
  AddTo(tensor, factor, MutableView(residual_));
}

}  // namespace gradwire
