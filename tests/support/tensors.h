// Making and reading tensors in tests.
#pragma once

#include <cmath>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "common/codec/payload.h"
#include "common/compression/encoded_tensor.h"

namespace gradwire {

using Values = std::vector<float>;

inline Layout LayoutOf(std::initializer_list<size_t> sizes) {
  Layout layout;
  for (size_t size : sizes) {
    layout.push_back({"t" + std::to_string(layout.size()), {static_cast<int64_t>(size)}});
  }
  return layout;
}

inline Values ValuesOf(const CompressedTensor& tensor) {
  Values values(tensor.size);
  Expand(tensor, MutableView(values));
  return values;
}

inline Values Gaussian(size_t size, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  Values values(size);
  for (float& value : values) value = normal(random);
  return values;
}

inline constexpr int kTensorKinds = 7;

// The kinds of tensor that trouble a selection or an encoder.
inline Values AwkwardTensor(int kind, size_t size, uint64_t seed) {
  Values values = Gaussian(size, seed);
  for (size_t i = 0; i < size; ++i) {
    float& x = values[i];
    if (kind == 1) x = x * x * x * x * x;                                     // Heavy tails.
    if (kind == 2) x *= i < size / 50 ? 1e3F : 1;                             // Two scales.
    if (kind == 3) x = std::fabs(x) > 2.5F ? x : 0;                           // Mostly zero.
    if (kind == 4) x = std::round(x);                                         // Many ties.
    if (kind == 5) x = std::copysign(0.5F, x);                                // One magnitude.
    if (kind == 6) x = std::fabs(x) < 0.05F ? -0.0F : static_cast<float>(i);  // Rising.
  }
  return values;
}

inline std::string PayloadOf(const Values& values, const Compressor& compressor) {
  const CompressedTensor tensor = CompressOnce(View(values), compressor).value();
  return EncodePayload({&tensor, 1});
}

inline Values DecodeValues(std::string_view payload, size_t size) {
  return ValuesOf(DecodePayload(payload, LayoutOf({size})).value()[0]);
}

inline Compressor WithValueBits(Compressor compressor, int bits) {
  compressor.value_bits = bits;
  return compressor;
}

inline std::vector<Compressor> EveryCompressor(double density) {
  return {
      Dense(),      Dgc(density), WithValueBits(Dgc(density), 16), WithValueBits(Dgc(density), 2),
      Stc(density), SignSgd()};
}

}  // namespace gradwire
