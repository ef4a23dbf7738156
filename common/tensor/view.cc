#include "gradwire/tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "absl/log/check.h"
#include "common/tensor/kernels.h"
#include "hwy/base.h"

namespace gradwire {
namespace {

static_assert(std::endian::native == std::endian::little, "the formats are little-endian");

template <typename Visitor>
auto VisitDType(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat64:
      return visit(double{});
    case DType::kFloat16:
      return visit(hwy::float16_t{});
    case DType::kBFloat16:
      return visit(hwy::bfloat16_t{});
    case DType::kInt64:
    case DType::kIntegerAsFloat64:
      return visit(int64_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kUInt64:
      return visit(uint64_t{});
    case DType::kUInt32:
      return visit(uint32_t{});
    case DType::kUInt16:
      return visit(uint16_t{});
    case DType::kUInt8:
    case DType::kBool:
      return visit(uint8_t{});
    case DType::kFloat32:
      break;
  }
  return visit(float{});
}

template <typename T>
T LoadAt(const void* data, size_t index) {
  T value;
  hwy::CopyBytes<sizeof(T)>(static_cast<const char*>(data) + index * sizeof(T), &value);
  return value;
}

template <typename To, typename From>
To ConvertValue(From value) {
  if constexpr (hwy::IsSpecialFloat<From>()) {
    return ConvertValue<To>(hwy::ConvertScalarTo<float>(value));
  } else if constexpr (hwy::IsSpecialFloat<To>()) {
    return hwy::ConvertScalarTo<To>(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    // The next power of two is the first double that does not fit.
    constexpr double kBeyond =
        2 * static_cast<double>(To{1} << (std::numeric_limits<To>::digits - 1));
    const double rounded = std::nearbyint(static_cast<double>(value));
    if (rounded >= kBeyond) return std::numeric_limits<To>::max();
    return std::isnan(rounded)
               ? 0
               : static_cast<To>(std::max<double>(rounded, std::numeric_limits<To>::min()));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

size_t ByteWidth(DType dtype) {
  return VisitDType(dtype, [](auto zero) { return sizeof(zero); });
}

std::string_view DTypeName(DType dtype) {
  constexpr std::array kNames = {"float32", "float64", "float16", "bfloat16", "int64",
                                 "int32",   "int16",   "int8",    "uint64",   "uint32",
                                 "uint16",  "uint8",   "bool",    "integer"};
  return kNames.at(static_cast<size_t>(dtype));
}

DType HeldAs(DType dtype) {
  if (dtype == DType::kIntegerAsFloat64) return DType::kFloat64;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? DType::kFloat32 : dtype;
}

float LargestFinite(DType dtype) {
  return dtype == DType::kFloat16 ? 65504 : dtype == DType::kBFloat16 ? 0x1.fep127F : FLT_MAX;
}

void Convert(TensorView from, MutableTensorView to) {
  CHECK_EQ(from.size, to.size);
  if (from.size == 0) return;
  if (from.dtype == to.dtype) {
    std::memmove(to.data, from.data, from.bytes().size());
    return;
  }
  VisitDType(from.dtype, [&]<typename From>(From) {
    VisitDType(to.dtype, [&]<typename To>(To) {
      auto* out = static_cast<To*>(to.data);
      for (size_t i = 0; i < from.size; ++i) out[i] = ConvertValue<To>(LoadAt<From>(from.data, i));
    });
  });
}

bool EqualsRounded(TensorView from, TensorView to) {
  if (from.dtype == to.dtype) return from.bytes() == to.bytes();
  std::array<double, kBlockSize> scratch;
  for (size_t begin = 0; begin < from.size; begin += kBlockSize) {
    const MutableTensorView rounded = {scratch.data(), std::min(kBlockSize, from.size - begin),
                                       to.dtype};
    Convert(from.Slice(begin, rounded.size), rounded);
    if (TensorView(rounded).bytes() != to.Slice(begin, rounded.size).bytes()) return false;
  }
  return true;
}

double Peak(TensorView view) {
  if (HeldAs(view.dtype) != DType::kFloat32) {
    // Magnitudes order as their bit patterns do, with NaN above infinity.
    uint64_t peak = 0;
    std::array<double, kBlockSize> block;
    for (size_t begin = 0; begin < view.size; begin += kBlockSize) {
      const std::span values(block.data(), std::min(kBlockSize, view.size - begin));
      Convert(view.Slice(begin, values.size()), MutableView(values));
      for (double x : values) peak = std::max(peak, std::bit_cast<uint64_t>(std::fabs(x)));
    }
    return std::bit_cast<double>(peak);
  }
  if (view.dtype == DType::kFloat32 && std::bit_cast<uintptr_t>(view.data) % sizeof(float) == 0) {
    return std::bit_cast<float>(
        kernels::PeakBits({static_cast<const float*>(view.data), view.size}));
  }
  uint32_t peak = 0;
  std::array<float, kBlockSize> block;
  for (size_t begin = 0; begin < view.size; begin += kBlockSize) {
    const std::span values(block.data(), std::min(kBlockSize, view.size - begin));
    Convert(view.Slice(begin, values.size()), MutableView(values));
    peak = std::max(peak, kernels::PeakBits(values));
  }
  return std::bit_cast<float>(peak);
}

}  // namespace gradwire
