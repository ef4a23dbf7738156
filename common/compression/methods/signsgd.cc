// signSGD (Bernstein et al., arXiv 1810.05291): the sign of every entry.
#include <algorithm>
#include <array>

#include "common/codec/bit_stream.h"
#include "common/compression/method.h"
#include "common/tensor/kernels.h"

namespace gradwire {
namespace {

CompressedTensor CompressSigns(const Signal& signal, const Compressor& /*compressor*/,
                               const RoundSettings& round) {
  if (round.rate == 0) return {signal.size, SparseForm{}};
  const size_t words = WordsForBits(signal.size);
  SignForm signs = {round.rate, std::vector<uint64_t>(words), std::vector<uint64_t>(words)};
  std::array<float, kBlockSize> scratch;
  for (size_t begin = 0; begin < signal.size; begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, signal.size - begin);
    kernels::PackSigns(signal.update->Read(begin, {scratch.data(), count}),
                       &signs.nonzero[begin / 64], &signs.negative[begin / 64]);
  }
  return {signal.size, std::move(signs)};
}

}  // namespace

extern const MethodInfo kSignSgdMethod = {
    .method = Method::kSignSgd,
    .name = "signsgd",
    .sparse = false,
    .has_momentum = true,
    .compress = CompressSigns,
    .nominal_bits = [](const CompressedTensor& tensor) -> uint64_t { return tensor.size; },
};

}  // namespace gradwire
