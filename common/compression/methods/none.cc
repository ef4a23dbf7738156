// No compression.
#include "common/compression/method.h"

namespace gradwire {
namespace {

CompressedTensor CompressNone(const Signal& signal, const Compressor& /*compressor*/,
                              const RoundSettings& /*round*/) {
  const Update& update = *signal.update;
  const DType held = HeldAs(update.values.dtype);
  if (held == update.values.dtype && !update.base && update.scale == 1 && signal.residual.empty()) {
    return {signal.size, DenseForm{update.values, nullptr}};
  }
  Tensor values(signal.size, held);
  update.CopyTo(values.mutable_view());
  if (!signal.residual.empty()) {
    AddTo({signal.size, DenseForm{View(signal.residual), nullptr}}, 1, values.mutable_view());
  }
  return OwningDense(std::move(values));
}

}  // namespace

extern const MethodInfo kNoneMethod = {
    .method = Method::kNone,
    .name = "none",
    .feedback = Feedback::kMissedPushes,
    .compress = CompressNone,
    .nominal_bits = [](const CompressedTensor& tensor) -> uint64_t { return 32 * tensor.size; },
};

}  // namespace gradwire
