// A tensor after compression and before encoding, or after decoding.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "common/base/buffer_pool.h"
#include "common/tensor/tensor.h"
#include "gradwire/tensor.h"

namespace gradwire {

// How the value of an entry is written. The numbers appear in payloads and never change.
enum class ValueCoding : uint8_t {
  kFloat32 = 1,
  kFloat64 = 2,
  kBFloat16 = 3,
  kSign = 4,    // Every entry has the same magnitude.
  kTwoBit = 5,  // Every entry has one of two magnitudes.
};

size_t BitsPerValue(ValueCoding coding);

// "No gradient", as opposed to a gradient of zero.
struct AbsentForm {};

// Every entry, as float32, float64 or bfloat16, or in the type of an integer tensor.
struct DenseForm {
  TensorView values;
  std::shared_ptr<const void> owner;  // Null when the caller keeps `values` alive.
};

// Some entries; the others are zero. `coding` represents every value exactly and is not kFloat64.
struct SparseForm {
  std::vector<uint32_t> indices;  // Ascending.
  std::vector<float> values;
  ValueCoding coding = ValueCoding::kFloat32;
};

// Entry i is bit i % 64 of word i / 64. Words that are given no value are not initialised.
using Bitmap = std::vector<uint64_t, ReusingAllocator<uint64_t>>;

// Entries of -scale, 0 or +scale, as two bitmaps. `negative` is a subset of `nonzero`.
struct SignForm {
  float scale = 1;
  Bitmap nonzero;
  Bitmap negative;
};

struct CompressedTensor {
  size_t size = 0;
  std::variant<AbsentForm, DenseForm, SparseForm, SignForm> form;
  // A replacement is dense, and gives the tensor's new values instead of a change. Integers travel
  // only so.
  bool replaces = false;
  // Of a replacement of floats in a result: the share that the old values keep, for the ranks that
  // have not changed them.
  double kept = 0;

  bool absent() const { return std::holds_alternative<AbsentForm>(form); }
};

// "No gradient" for every tensor.
std::vector<CompressedTensor> Absent(const Layout& layout);

// A dense tensor that owns `values`.
CompressedTensor OwningDense(Tensor values);
// A replacement with a copy of `values`, as `dtype`.
CompressedTensor Replacement(TensorView values, DType dtype);

// The signs of `values`, times `scale`.
SignForm SignsOf(std::span<const float> values, float scale);

// The indices of the set bits, ascending.
std::vector<uint32_t> SetBits(std::span<const uint64_t> bitmap);

// The same entries in the other form. ToSigns requires the coding kSign.
SparseForm ToSparse(const SignForm& signs);
SignForm ToSigns(const SparseForm& sparse, size_t size);

// sum += factor * tensor, for a float32 or float64 `sum` that covers the entries from `begin`, a
// multiple of 64. Entries that a sparse or sign form leaves out keep their bits.
void AddTo(const CompressedTensor& tensor, double factor, MutableTensorView sum, size_t begin = 0);

// The same for weights, with a factor of 1, except that a replacement overwrites them.
void ApplyTo(const CompressedTensor& tensor, MutableTensorView weights, size_t begin = 0);

// Overwrites `out`, of any type, with the tensor's entries. An absent tensor gives zeros.
void Expand(const CompressedTensor& tensor, MutableTensorView out);

// The largest magnitude.
double Peak(const CompressedTensor& tensor);

// In time that follows the entries that the form holds, and the same on every processor.
double SquaredNorm(const CompressedTensor& tensor);

// The memory that the tensor holds, not counting dense values, which it shares.
size_t HeapBytes(const CompressedTensor& tensor);

}  // namespace gradwire
