// The hot loops over bitmaps and bytes, dispatched as those of kernels.h are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace gradwire::kernels {

size_t CountBits(std::span<const uint64_t> words);

inline constexpr uint64_t kNibbleFirsts = 0x1111'1111'1111'1111;

// All four bits of each nibble that has one set.
constexpr uint64_t WholeNibbles(uint64_t word) {
  word |= word >> 2;
  return ((word | word >> 1) & kNibbleFirsts) * 15;
}

// The nibbles of word ^ flip that have a bit set.
size_t CountNibbles(std::span<const uint64_t> words, uint64_t flip);

inline constexpr size_t kListSlack = 3;

// Writes the ascending indices of the bits that are set in word ^ flip, and up to kListSlack
// more.
void ListBits(std::span<const uint64_t> words, uint64_t flip, uint32_t* indices);

// One mask for each word, or with a stride of 0 the same for all.
struct Masks {
  const uint64_t* first;
  size_t stride = 1;
};

// Appends the bits that the masks select to a stream of `position` bits, and returns its new
// length. The stream needs 8 bytes of room beyond its end.
uint64_t PutBits(std::span<const uint64_t> words, Masks masks, char* stream, uint64_t position);
// The reverse, which clears the other bits. It reads zeros beyond the end.
uint64_t GetBits(std::span<uint64_t> words, Masks masks, std::string_view stream,
                 uint64_t position);

// The term of the word at `index` in a sum of hashes. For each index it is a bijection, so a change
// of any one word changes the sum.
inline constexpr uint32_t kHashStride = 2 * 0x9e37'79b1U;
constexpr uint32_t HashWord(uint32_t word, size_t index) {
  return (word ^ word >> 15) * (static_cast<uint32_t>(index) * kHashStride + 1);
}
// The sum of HashWord over aligned 32-bit words.
uint32_t SumOfHashes(const void* words, size_t count);

// Continues a CRC32C. conda-forge's Abseil is built without the processor's instruction for it.
uint32_t ExtendCrc32c(uint32_t crc, std::string_view bytes);

}  // namespace gradwire::kernels
