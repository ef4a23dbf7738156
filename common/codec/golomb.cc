#include "common/codec/golomb.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire {
namespace {

// One code of any length.
absl::StatusOr<uint64_t> ReadLongCode(size_t size, size_t parameter, BitReader& in) {
  uint64_t quotient = 0;
  uint64_t window = in.Peek();
  for (; window == 0; window = in.Peek()) {
    if (in.overrun()) return Damaged("the data is truncated");
    quotient += BitReader::kPeekBits;
    in.Skip(BitReader::kPeekBits);
  }
  const auto zeros = static_cast<size_t>(std::countr_zero(window));
  in.Skip(zeros + 1);
  // A quotient above the size is out of range already; the cap keeps the shift from overflowing.
  return (std::min<uint64_t>(quotient + zeros, size) << parameter) | in.Get(parameter);
}

}  // namespace

int RiceParameter(size_t count, size_t size) {
  if (count >= size) return 0;
  const double q = (static_cast<double>(count) + 1) / (static_cast<double>(size) + 1);
  const double ratio = std::log(std::numbers::phi - 1) / std::log1p(-q);
  return std::max(0, 1 + std::ilogb(ratio));
}

double ExpectedRiceBits(size_t count, size_t size) {
  const int b = RiceParameter(count, size);
  const double q = (static_cast<double>(count) + 1) / (static_cast<double>(size) + 1);
  return static_cast<double>(count) * (b + 1 / (1 - std::pow(1 - q, std::ldexp(1.0, b))));
}

uint64_t RiceBits(std::span<const uint32_t> indices, int parameter) {
  if (indices.empty()) return 0;
  // The zeros skipped add up to less than the tensor's size, so 32 bits hold the sum.
  uint32_t unary = indices[0] >> parameter;
  for (size_t i = 1; i < indices.size(); ++i) {
    unary += (indices[i] - indices[i - 1] - 1) >> parameter;
  }
  return unary + indices.size() * (static_cast<uint64_t>(parameter) + 1);
}

RiceCode CheapestRiceCode(std::span<const uint32_t> indices, size_t size) {
  const int start = std::min(RiceParameter(indices.size(), size), kMaxRiceParameter);
  RiceCode best = {start, RiceBits(indices, start)};
  // The length is convex in the parameter, so walking downhill finds the minimum.
  for (int direction : {-1, 1}) {
    for (int b = start + direction; b >= 0 && b <= kMaxRiceParameter; b += direction) {
      const uint64_t bits = RiceBits(indices, b);
      if (bits >= best.bits) break;
      best = {b, bits};
    }
    if (best.parameter != start) break;
  }
  return best;
}

void WriteRice(std::span<const uint32_t> indices, int parameter, BitWriter& out) {
  const auto b = static_cast<size_t>(parameter);
  const size_t longest_run = BitWriter::kMaxBits - 1 - b;
  const auto code_of = [b](uint32_t skipped) { return ((skipped & LowBits(b)) << 1) | 1; };
  uint32_t next = 0;
  for (size_t i = 0; i < indices.size(); next = indices[i++] + 1) {
    const uint32_t skipped = indices[i] - next;
    size_t zeros = skipped >> b;
    // Each write waits for the last, so two codes share one where they fit.
    if (i + 1 < indices.size()) {
      const uint32_t second = indices[i + 1] - indices[i] - 1;
      if (const size_t start = zeros + 1 + b + (second >> b); start <= longest_run) {
        out.Put(code_of(skipped) << zeros | code_of(second) << start, start + 1 + b);
        ++i;
        continue;
      }
    }
    for (; zeros > longest_run; zeros -= longest_run) out.Put(0, longest_run);
    out.Put(code_of(skipped) << zeros, zeros + 1 + b);
  }
}

absl::StatusOr<std::vector<uint32_t>> ReadRice(uint64_t count, size_t size, int parameter,
                                               BitReader& in) {
  const auto b = static_cast<size_t>(parameter);
  if (count > size) return Damaged("it lists ", count, " of ", size, " entries");
  if (count * (b + 1) > in.remaining_bits()) return Damaged("the data is truncated");
  std::vector<uint32_t> indices(count);
  uint64_t next = 0;
  for (size_t i = 0; i < count && next <= size;) {
    // One load serves every code that lies within it.
    uint64_t window = in.Peek();
    size_t used = 0;
    for (; i < count; ++i) {
      const auto zeros = static_cast<size_t>(std::countr_zero(window));
      if (used + zeros + 1 + b > BitReader::kPeekBits) break;
      next += (zeros << b) | ((window >> (zeros + 1)) & LowBits(b));
      indices[i] = static_cast<uint32_t>(next++);
      window >>= zeros + 1 + b;
      used += zeros + 1 + b;
    }
    in.Skip(used);
    if (used > 0) continue;
    ABSL_ASSIGN_OR_RETURN(const uint64_t skipped, ReadLongCode(size, b, in));
    next += skipped;
    indices[i++] = static_cast<uint32_t>(next++);
  }
  if (next > size) return Damaged("index ", next - 1, " is out of range for ", size, " entries");
  return indices;
}

}  // namespace gradwire
