// signSGD (Bernstein et al., arXiv 1810.05291): the sign of every entry.
#include <algorithm>
#include <array>

#include "common/codec/bit_stream.h"
#include "common/compression/method.h"
#include "common/tensor/kernels.h"
#include "common/tensor/parallel.h"

namespace gradwire {
namespace {

CompressedTensor CompressSigns(const Signal& signal, const Compressor& /*compressor*/,
                               const RoundSettings& round) {
  const size_t words = WordsForBits(signal.size);
  SignForm signs = {round.rate, Bitmap(words), Bitmap(words)};
  std::vector<uint32_t> peaks(PartsFor(signal.size, signal.threads));
  ForEachPart(signal.size, peaks.size(), [&](size_t part, size_t first, size_t end) {
    std::array<float, kBlockSize> scratch;
    uint32_t peak = 0;
    const std::span plain = signal.update->Plain();
    const size_t step = plain.empty() ? kBlockSize : end - first;
    for (size_t begin = first; begin < end; begin += step) {
      const size_t count = std::min(step, end - begin);
      const std::span block = plain.empty() ? signal.update->Read(begin, {scratch.data(), count})
                                            : plain.subspan(begin, count);
      peak = std::max(
          peak, kernels::PackSigns(block, &signs.nonzero[begin / 64], &signs.negative[begin / 64]));
    }
    peaks[part] = peak;
  });
  if (signal.peak_bits != nullptr) *signal.peak_bits = std::ranges::max(peaks);
  if (round.rate == 0) return {signal.size, SparseForm{}};
  return {signal.size, std::move(signs)};
}

}  // namespace

extern const MethodInfo kSignSgdMethod = {
    .method = Method::kSignSgd,
    .name = "signsgd",
    .feedback = Feedback::kNone,
    .settings = {"momentum"},
    .aggregation = Aggregation::kVote,
    .compresses_results = true,
    .compress = CompressSigns,
    .nominal_bits = [](const CompressedTensor& tensor) -> uint64_t { return tensor.size; },
};

}  // namespace gradwire
