// The hot loops over floats, dispatched at run time to the best instruction set of this processor.
// Every target gives the same bits: nothing here reorders a sum or fuses a multiply with an add.
//
// Magnitudes are compared as the bit patterns of their absolute values, which order as the numbers
// do and put NaN above infinity. In a bitmap, entry i is bit i % 64 of word i / 64.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

namespace gradwire::kernels {

// The collecting kernels may write this many indices beyond those that they report.
inline constexpr size_t kCollectSlack = 16;

inline uint32_t MagnitudeBits(float x) { return std::bit_cast<uint32_t>(x) & 0x7fffffffU; }

// The Highway target in use, such as HWY_AVX2.
int64_t ActiveTarget();

uint32_t PeakBits(std::span<const float> x);

// For reports only: unlike the others' results, its rounding depends on the instruction set.
double SumOfSquares(std::span<const float> x);
double SumOfSquares(std::span<const double> x);

// Writes the ascending indices of entries whose magnitude is at least `threshold` (1 or more) and
// returns how many there are.
size_t Collect(std::span<const float> x, uint32_t threshold, uint32_t* indices);

// scale * (values - base), where a null `base` is zero.
struct Addend {
  const float* values;
  const float* base = nullptr;
  float scale = 1;
  float* rewound = nullptr;  // If set, it gets a copy of `base`. It may be `values`.
};

// sum += x, then Collect(sum), in one pass.
size_t AddAndCollect(std::span<float> sum, const Addend& x, uint32_t threshold, uint32_t* indices);

// out = a - b.
void Subtract(const float* a, const float* b, std::span<float> out);

// sum = decay * sum + x.
void DecayAndAdd(std::span<float> sum, float decay, const float* x);

// Fills two bitmaps: which entries are not zero, and which are below zero. Returns PeakBits.
uint32_t PackSigns(std::span<const float> x, uint64_t* nonzero, uint64_t* negative);

// sum += ±scale at the entries set in `nonzero`. Other entries keep their bits.
void AddSigns(std::span<float> sum, float scale, const uint64_t* nonzero, const uint64_t* negative);

void SortAscending(std::span<uint64_t> keys);

// The k-th largest of `keys` (k from 1), which it reorders.
uint32_t KthLargest(std::span<uint32_t> keys, size_t k);

}  // namespace gradwire::kernels
