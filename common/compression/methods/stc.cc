// Sparse Ternary Compression (Sattler et al., arXiv 1903.02891): the signs of the largest entries,
// and their mean magnitude.
#include "common/codec/golomb.h"
#include "common/compression/bit_counts.h"
#include "common/compression/method.h"
#include "common/compression/quantize.h"

namespace gradwire {
namespace {

CompressedTensor CompressStc(const Signal& signal, const Compressor& compressor,
                             const RoundSettings& round) {
  SparseForm entries = SelectForRound(signal, compressor, round);
  Quantize(entries, round.coding, round.max_magnitude);
  return {signal.size, std::move(entries)};
}

// The sum of ceil(gap / 2^b) + b + 2 over the entries: the real code's length and two bits more.
uint64_t StcNominalBits(const CompressedTensor& tensor) {
  const std::vector<uint32_t> indices = NonzeroIndices(tensor);
  if (indices.size() == tensor.size) return tensor.size;
  return RiceBits(indices, RiceParameter(indices.size(), tensor.size)) + 2 * indices.size();
}

}  // namespace

extern const MethodInfo kStcMethod = {
    .method = Method::kStc,
    .name = "stc",
    .feedback = Feedback::kResidual,
    .settings = {"density", "sample_fraction", "warmup_rounds"},
    .compresses_results = true,
    .compress = CompressStc,
    .nominal_bits = StcNominalBits,
    .estimated_bits = EstimatedStcBits,
};

}  // namespace gradwire
