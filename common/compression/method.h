// What a compression method provides. A new one is a file in methods/ that defines its MethodInfo,
// a number in `Method`, and a line in the table of method.cc.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstdint>
#include <string_view>

#include "common/codec/compressed_tensor.h"
#include "common/compression/selection.h"
#include "gradwire/compression.h"

namespace gradwire {

inline constexpr double kMaxMomentum = 0.9999;

// What changes from round to round.
struct RoundSettings {
  double density = 1;
  uint64_t seed = 0;  // Of sampled selection.
  // A sparse method sends no larger magnitude, and the excess stays in the residual.
  float max_magnitude = FLT_MAX;
  float rate = 1;  // The magnitude that signsgd gives its signs.
  int threads = 1;
  ValueCoding coding = ValueCoding::kSign;  // Of stc's values. Only an automatic rule changes it.
};

// What becomes of the part of an update that the server does not get.
enum class Feedback : uint8_t {
  // The method selects entries. It leaves residual + update in the signal's residual, and what it
  // did not send goes in later rounds. Any other method only reads the signal.
  kResidual,
  // The method is lossless, so only a push that missed its round stays behind.
  kMissedPushes,
  // Nothing is kept. The method sends signs times the round's rate, and fills in Signal::peak_bits.
  kNone,
};

struct MethodInfo {
  Method method;
  std::string_view name;
  Feedback feedback;
  // The names of the CompressorSettings that it has. The others must keep their defaults.
  std::array<std::string_view, 8> settings = {};
  // The usual recipe: how pushes are combined, and whether results are compressed as pushes are or
  // else sent exactly.
  Aggregation aggregation = Aggregation::kMean;
  bool compresses_results = false;
  CompressedTensor (*compress)(const Signal&, const Compressor&, const RoundSettings&);
  // The literature's count for a tensor that is present, and its formula for `count` of `size`
  // entries, if it has one.
  uint64_t (*nominal_bits)(const CompressedTensor&);
  double (*estimated_bits)(size_t count, size_t size) = nullptr;

  bool Has(std::string_view setting) const {
    return std::ranges::find(settings, setting) != settings.end();
  }
  bool sparse() const { return feedback == Feedback::kResidual; }
  bool lossless() const { return feedback == Feedback::kMissedPushes; }
  bool sends_signs() const { return feedback == Feedback::kNone; }
};

// SelectLargest with the round's settings.
SparseForm SelectForRound(const Signal& signal, const Compressor& compressor,
                          const RoundSettings& round);

// Null for a number that is no method.
const MethodInfo* FindMethod(Method method);
// Requires a valid compressor.
inline const MethodInfo& MethodOf(const Compressor& compressor) {
  return *FindMethod(compressor.method);
}

}  // namespace gradwire
