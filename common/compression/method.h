// What a compression method provides. A new one is a file in methods/ that defines its MethodInfo,
// a number in `Method`, and a line in the table of method.cc.
#pragma once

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
};

struct MethodInfo {
  Method method;
  std::string_view name;
  // Whether it selects entries. Such a method leaves residual + update in the signal's residual and
  // has error feedback; any other only reads the signal.
  bool sparse;
  bool has_momentum;
  CompressedTensor (*compress)(const Signal&, const Compressor&, const RoundSettings&);
  // The literature's count for a tensor that is present.
  uint64_t (*nominal_bits)(const CompressedTensor&);
};

// SelectLargest with the round's settings.
SparseForm SelectForRound(const Signal& signal, const Compressor& compressor,
                          const RoundSettings& round);

// Null for a number that is no method.
const MethodInfo* FindMethod(Method method);

}  // namespace gradwire
