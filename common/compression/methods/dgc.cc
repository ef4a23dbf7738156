// Deep Gradient Compression (Lin et al., arXiv 1712.01887): the largest entries, with their values.
// Its momentum correction, masking and clipping span rounds and tensors, and are in
// explicit_rule.cc.
#include "common/compression/bit_counts.h"
#include "common/compression/method.h"
#include "common/compression/quantize.h"

namespace gradwire {
namespace {

CompressedTensor CompressDgc(const Signal& signal, const Compressor& compressor,
                             const RoundSettings& round) {
  SparseForm entries = SelectForRound(signal, compressor, round);
  if (compressor.value_bits != 32) {
    Quantize(entries, compressor.value_bits == 16 ? ValueCoding::kBFloat16 : ValueCoding::kTwoBit,
             round.max_magnitude);
  }
  return {signal.size, std::move(entries)};
}

}  // namespace

extern const MethodInfo kDgcMethod = {
    .method = Method::kDgc,
    .name = "dgc",
    .feedback = Feedback::kResidual,
    .settings = {"density", "sample_fraction", "value_bits", "momentum", "clip_norm",
                 "warmup_rounds"},
    .compress = CompressDgc,
    .nominal_bits = [](const CompressedTensor& tensor) -> uint64_t {
      return 48 * NonzeroIndices(tensor).size();
    },
};

}  // namespace gradwire
