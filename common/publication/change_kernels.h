// The passes that coding a version's changes makes over all its weights, dispatched at run time.
// A word is an element of 1, 2, 4 or 8 bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace gradwire::kernels {

inline constexpr size_t kExponentClasses = 16;

// A word's exponent is its highest 16 bits, without the sign, shifted down by `exponent_shift`.
struct WordFormat {
  size_t bytes;
  int exponent_shift;
};

// The classes of a block of words, in a form that counts them in constant time. A word's *rank* is
// the number of words of its class before it in the block.
struct ClassIndex {
  static constexpr size_t kRun = 64;
  static constexpr size_t kRuns = 128;
  static constexpr size_t kWords = kRun * kRuns;

  // For each run of words, a bitmap of each bit of their classes.
  std::array<std::array<uint64_t, 4>, kRuns> planes;
  // For each class, its words before each run, and in all.
  std::array<std::array<int16_t, kRuns>, kExponentClasses> before;
  std::array<uint32_t, kExponentClasses> totals;
};

struct RankedWord {
  uint32_t word_class;
  uint32_t rank;
};

// A word's class is how far its exponent is below `top`, kept within the classes. Takes up to
// ClassIndex::kWords, which must be aligned.
void IndexClasses(const char* words, size_t count, WordFormat format, int top, ClassIndex& index);
RankedWord RankOf(const ClassIndex& index, size_t place);
// The reverse. Requires a rank below its class's total.
size_t PlaceOf(const ClassIndex& index, RankedWord word);

// Writes the ascending indices at which the words differ, and returns how many there are.
size_t FindDifferentWords(const char* a, const char* b, size_t count, size_t word_bytes,
                          uint32_t* indices);

// To the nearest, and ties to even.
void RoundToBFloat16(const char* floats, size_t count, char* out);

}  // namespace gradwire::kernels
