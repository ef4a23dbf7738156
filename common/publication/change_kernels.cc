#include "common/publication/change_kernels.h"

#include <algorithm>
#include <bit>
#include <cstring>

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/publication/change_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradwire::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kRun = ClassIndex::kRun;
using Bytes = hn::CappedTag<uint8_t, kRun>;

// Asks for bytes that lie further on than the hardware's own prefetcher looks.
HWY_INLINE void PrefetchBeyond(const char* bytes, size_t distance, size_t count) {
  // The address may lie beyond the array, which a prefetch allows and pointer arithmetic does not.
  for (size_t line = 0; line < count; line += 64)
    hwy::Prefetch(std::bit_cast<const char*>(std::bit_cast<uintptr_t>(bytes) + distance + line));
}

HWY_INLINE uint64_t BitsOf(hn::Mask<Bytes> mask) {
  uint64_t bits = 0;
  hn::StoreMaskBits(Bytes(), mask, reinterpret_cast<uint8_t*>(&bits));
  return bits;
}

template <typename Word>
HWY_INLINE void Classify(const char* HWY_RESTRICT words, size_t count, int shift, int16_t top,
                         uint8_t* HWY_RESTRICT classes) {
  const auto lowest = static_cast<int16_t>(kExponentClasses - 1);
  size_t i = 0;
  if constexpr (sizeof(Word) == 2) {
    const hn::CappedTag<int16_t, kRun> d;
    const hn::Rebind<uint8_t, decltype(d)> narrow;
    const size_t lanes = hn::Lanes(d);  // On Arm, GCC unrolls no loop whose condition has a call.
    HWY_UNROLL(4)
    for (; i + lanes <= count; i += lanes) {
      const auto some = hn::LoadU(d, reinterpret_cast<const int16_t*>(words) + i);
      const auto exponents = hn::ShiftRightSame(hn::And(some, hn::Set(d, 0x7fff)), shift);
      const auto below = hn::Min(hn::Sub(hn::Set(d, top), exponents), hn::Set(d, lowest));
      hn::StoreU(hn::DemoteTo(narrow, below), narrow, classes + i);
    }
  }
  for (; i < count; ++i) {
    Word word;
    std::memcpy(&word, words + i * sizeof(word), sizeof(word));
    const auto high = static_cast<int>((word >> (8 * sizeof(word) - 16)) & 0x7fffU);
    classes[i] = static_cast<uint8_t>(std::clamp<int>(top - (high >> shift), 0, lowest));
  }
}

HWY_INLINE uint64_t WordsOfClass(const std::array<uint64_t, 4>& planes, size_t word_class) {
  uint64_t words = ~uint64_t{0};
  HWY_UNROLL(4)
  for (size_t bit = 0; bit < 4; ++bit) words &= planes[bit] ^ ((word_class >> bit & 1) - 1);
  return words;
}

void IndexClassesImpl(const char* words, size_t count, WordFormat format, int16_t top,
                      ClassIndex* HWY_RESTRICT index) {
  const Bytes d;
  const size_t runs = (count + kRun - 1) / kRun;
  HWY_ALIGN uint8_t classes[ClassIndex::kWords];
  const int shift = format.exponent_shift;
  if (format.bytes == 1) std::fill_n(classes, count, 0);
  if (format.bytes == 2) Classify<uint16_t>(words, count, shift, top, classes);
  if (format.bytes == 4) Classify<uint32_t>(words, count, shift, top, classes);
  if (format.bytes == 8) Classify<uint64_t>(words, count, shift, top, classes);
  std::fill(classes + count, classes + runs * kRun, 0);
  std::array<uint32_t, kExponentClasses> totals = {};
  for (size_t run = 0; run < runs; ++run) {
    // The next block arrives while this one is counted.
    PrefetchBeyond(words, (count + run * kRun) * format.bytes, kRun * format.bytes);
    std::array<uint64_t, 4> planes = {};
    HWY_UNROLL(4)
    for (size_t i = 0; i < kRun; i += hn::Lanes(d)) {
      const auto some = hn::Load(d, classes + run * kRun + i);
      HWY_UNROLL(4)
      for (size_t bit = 0; bit < 4; ++bit)
        planes[bit] |= BitsOf(hn::TestBit(some, hn::Set(d, static_cast<uint8_t>(1 << bit)))) << i;
    }
    index->planes[run] = planes;
    HWY_UNROLL(16)
    for (size_t word_class = 0; word_class < kExponentClasses; ++word_class) {
      index->before[word_class][run] = static_cast<int16_t>(totals[word_class]);
      totals[word_class] += static_cast<uint32_t>(hwy::PopCount(WordsOfClass(planes, word_class)));
    }
  }
  totals[0] -= static_cast<uint32_t>(runs * kRun - count);
  index->totals = totals;
  for (auto& before : index->before) std::fill(before.begin() + runs, before.end(), INT16_MAX);
}

RankedWord RankOfImpl(const ClassIndex* index, size_t place) {
  const std::array<uint64_t, 4>& planes = index->planes[place / kRun];
  uint32_t word_class = 0;
  HWY_UNROLL(4)
  for (size_t bit = 0; bit < 4; ++bit)
    word_class |= static_cast<uint32_t>((planes[bit] >> place % kRun & 1) << bit);
  const uint64_t earlier = WordsOfClass(planes, word_class) & ((uint64_t{1} << place % kRun) - 1);
  const auto before = static_cast<uint32_t>(index->before[word_class][place / kRun]);
  return {word_class, before + static_cast<uint32_t>(hwy::PopCount(earlier))};
}

// Neither search has a branch to mispredict.
size_t PlaceOfImpl(const ClassIndex* index, RankedWord word) {
  const hn::CappedTag<int16_t, ClassIndex::kRuns> d;
  const int16_t* before = index->before[word.word_class].data();
  const auto rank = hn::Set(d, static_cast<int16_t>(word.rank));
  size_t run = ClassIndex::kRuns - 1;
  HWY_UNROLL(8)
  for (size_t i = 0; i < ClassIndex::kRuns; i += hn::Lanes(d))
    run -= hn::CountTrue(d, hn::Gt(hn::LoadU(d, before + i), rank));
  uint64_t bits = WordsOfClass(index->planes[run], word.word_class);
  size_t left = word.rank - static_cast<size_t>(before[run]);
  size_t place = run * kRun;
  HWY_UNROLL(6)
  for (size_t half = kRun / 2; half > 0; half /= 2) {
    const size_t low = hwy::PopCount(bits & ((uint64_t{1} << half) - 1));
    const size_t passes = size_t{0} - static_cast<size_t>(low <= left);
    left -= low & passes;
    bits >>= half & passes;
    place += half & passes;
  }
  return place;
}

size_t FindDifferentWordsImpl(const uint8_t* a, const uint8_t* b, size_t bytes, size_t word_bytes,
                              uint32_t* indices) {
  const Bytes d;
  const size_t log_width = hwy::Num0BitsBelowLS1Bit_Nonzero64(word_bytes);
  const uint64_t one_word = (uint64_t{1} << word_bytes) - 1;
  size_t found = 0;
  size_t begin = 0;
  for (; begin + kRun <= bytes; begin += kRun) {
    uint64_t bits = 0;
    HWY_UNROLL(4)
    for (size_t i = 0; i < kRun; i += hn::Lanes(d))
      bits |= BitsOf(hn::Ne(hn::LoadU(d, a + begin + i), hn::LoadU(d, b + begin + i))) << i;
    // A run usually has no difference or one, so the first is taken without a branch.
    do {
      const size_t byte =
          hwy::Num0BitsBelowLS1Bit_Nonzero64(bits | uint64_t{1} << 63) & ~(word_bytes - 1);
      indices[found] = static_cast<uint32_t>((begin + byte) >> log_width);
      found += bits != 0 ? 1 : 0;
      bits &= ~(one_word << byte);
    } while (bits != 0);
  }
  for (; begin < bytes; begin += word_bytes) {
    if (std::memcmp(a + begin, b + begin, word_bytes) != 0)
      indices[found++] = static_cast<uint32_t>(begin >> log_width);
  }
  return found;
}

HWY_INLINE void RoundSome(const char* HWY_RESTRICT floats, size_t count, char* HWY_RESTRICT out) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, floats + i * sizeof(bits), sizeof(bits));
    const bool is_nan = static_cast<int32_t>(bits & 0x7fffffffU) > 0x7f800000;
    const auto rounded =
        static_cast<uint16_t>((is_nan ? 0x7fc00000U : bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
    std::memcpy(out + i * sizeof(rounded), &rounded, sizeof(rounded));
  }
}

void RoundToBFloat16Impl(const char* floats, size_t count, char* out) {
  size_t i = 0;
  for (; i + kRun <= count; i += kRun) {
    PrefetchBeyond(floats + 4 * i, 4096, 4 * kRun);
    RoundSome(floats + 4 * i, kRun, out + 2 * i);
  }
  RoundSome(floats + 4 * i, count - i, out + 2 * i);
}

}  // namespace
}  // namespace gradwire::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire::kernels {

HWY_EXPORT(IndexClassesImpl);
HWY_EXPORT(FindDifferentWordsImpl);
HWY_EXPORT(RankOfImpl);
HWY_EXPORT(PlaceOfImpl);
HWY_EXPORT(RoundToBFloat16Impl);

void IndexClasses(const char* words, size_t count, WordFormat format, int top, ClassIndex& index) {
  HWY_DYNAMIC_DISPATCH(IndexClassesImpl)(words, count, format, static_cast<int16_t>(top), &index);
}

RankedWord RankOf(const ClassIndex& index, size_t place) {
  return HWY_DYNAMIC_DISPATCH(RankOfImpl)(&index, place);
}

size_t PlaceOf(const ClassIndex& index, RankedWord word) {
  return HWY_DYNAMIC_DISPATCH(PlaceOfImpl)(&index, word);
}

size_t FindDifferentWords(const char* a, const char* b, size_t count, size_t word_bytes,
                          uint32_t* indices) {
  return HWY_DYNAMIC_DISPATCH(FindDifferentWordsImpl)(reinterpret_cast<const uint8_t*>(a),
                                                      reinterpret_cast<const uint8_t*>(b),
                                                      count * word_bytes, word_bytes, indices);
}

void RoundToBFloat16(const char* floats, size_t count, char* out) {
  HWY_DYNAMIC_DISPATCH(RoundToBFloat16Impl)(floats, count, out);
}

}  // namespace gradwire::kernels
#endif
