// A binary range coder with adaptive probabilities. It uses integers only, so every processor
// decodes the same values.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace gradwire {

// The chance that the next bit is 0, of 65,536. It moves fast at first, and ever more slowly.
class BitModel {
 public:
  uint32_t zero() const { return zero_; }

  void Update(bool bit) {
    const int rate = static_cast<int>(std::bit_width(seen_));
    const uint32_t toward_zero = zero_ + ((0xffffU - zero_) >> rate);
    const uint32_t toward_one = zero_ - (zero_ >> rate);
    zero_ = static_cast<uint16_t>(bit ? toward_one : toward_zero);
    seen_ = static_cast<uint16_t>(seen_ + (seen_ < 64 ? 1 : 0));
  }

 private:
  uint16_t zero_ = 0x8000;
  uint16_t seen_ = 1;
};

// A number from 1 is its length in bits, coded by a binary tree of `kDepth` levels; then the bit
// below its highest, given that length; and then the rest as they are.
template <int kDepth>
struct NumberModel {
  std::array<BitModel, size_t{1} << kDepth> length;
  std::array<BitModel, size_t{1} << kDepth> second_bit;
};

inline constexpr int kMaxRawBits = 16;

// For choosing without a branch, since a well-coded bit cannot be predicted.
inline uint64_t MaskOf(bool bit) { return -static_cast<uint64_t>(bit); }

// The part of `range` that a chance of 2^32 stands for.
inline uint64_t PartOfRange(uint64_t range, uint64_t chance) {
  return static_cast<uint64_t>((static_cast<__uint128_t>(range) * chance) >> 32);
}

// A stream can end after this many bytes of the 8 that `range` spans, whatever follows it.
inline int ClosingBytes(uint64_t range) { return (std::countl_zero(range) + 9) / 8; }

class RangeEncoder {
 public:
  // `zero` is the chance of a 0, of 65,536.
  void Bit(uint32_t zero, bool bit) {
    const uint64_t bound = (range_ >> 16) * zero;
    Narrow(bound & MaskOf(bit), bound + ((range_ - 2 * bound) & MaskOf(bit)));
  }

  void Bit(BitModel& model, bool bit) {
    Bit(model.zero(), bit);
    model.Update(bit);
  }

  // A symbol that has the chances from `begin` to `end`, of 2^32.
  void Span(uint64_t begin, uint64_t end) {
    const uint64_t start = PartOfRange(range_, begin);
    Narrow(start, PartOfRange(range_, end) - start);
  }

  // The low `count` bits of `bits`.
  void Raw(uint64_t bits, int count) {
    for (; count > 0; count -= kMaxRawBits, bits >>= kMaxRawBits) {
      const int part = std::min(count, kMaxRawBits);
      Narrow((bits & ((uint64_t{1} << part) - 1)) * (range_ >> part), range_ >> part);
    }
  }

  // Requires a number from 1, of at most 2^kDepth bits.
  template <int kDepth>
  void Number(NumberModel<kDepth>& model, uint64_t number) {
    const int rest = static_cast<int>(std::bit_width(number)) - 1;
    size_t node = 1;
    for (int level = kDepth - 1; level >= 0; --level) {
      const bool bit = ((rest >> level) & 1) != 0;
      Bit(model.length[node], bit);
      node = 2 * node + (bit ? 1 : 0);
    }
    if (rest == 0) return;
    Bit(model.second_bit[rest], ((number >> (rest - 1)) & 1) != 0);
    Raw(number, rest - 1);
  }

  std::string Finish() && {
    words_.push_back(static_cast<uint32_t>(low_ >> 32));
    words_.push_back(static_cast<uint32_t>(low_));
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(uint32_t)};
  }

  // In place of that: the bytes from the highest, and only as many as delimit the stream.
  void AppendShortest(std::string& out) && {
    const int closing = ClosingBytes(range_);
    Raise(UINT64_MAX >> (8 * closing));
    const auto append = [&](uint64_t word, int bytes) {
      for (; bytes > 0; --bytes, word <<= 8) out.push_back(static_cast<char>(word >> 56));
    };
    for (uint32_t word : words_) append(uint64_t{word} << 32, sizeof(word));
    append(low_, closing);
  }

 private:
  void Raise(uint64_t start) {
    low_ += start;
    if (low_ < start) {
      for (auto word = words_.rbegin(); ++*word == 0;) ++word;
    }
  }

  void Narrow(uint64_t start, uint64_t width) {
    Raise(start);
    range_ = width;
    if (range_ >> 32 != 0) return;
    words_.push_back(static_cast<uint32_t>(low_ >> 32));
    low_ <<= 32;
    range_ <<= 32;
  }

  std::vector<uint32_t> words_;
  uint64_t low_ = 0;
  uint64_t range_ = UINT64_MAX;
};

// Any bytes decode to something, and zeros follow their end. Callers ask used_exactly() afterwards.
// `kOrder` is little for the bytes of Finish, and big for those of AppendShortest.
template <std::endian kOrder>
class BasicRangeDecoder {
 public:
  explicit BasicRangeDecoder(std::string_view bytes) : bytes_(bytes) {
    code_ = NextWord() << 32;
    code_ |= NextWord();
  }

  bool Bit(uint32_t zero) {
    const uint64_t bound = (range_ >> 16) * zero;
    const bool bit = code_ >= bound;
    Narrow(bound & MaskOf(bit), bound + ((range_ - 2 * bound) & MaskOf(bit)));
    return bit;
  }

  bool Bit(BitModel& model) {
    const bool bit = Bit(model.zero());
    model.Update(bit);
    return bit;
  }

  // Where among the chances of 2^32 the next symbol lies.
  uint32_t ApproximateChance() const {
    const int shift = std::countl_zero(range_);
    return static_cast<uint32_t>((code_ << shift) / (((range_ << shift) >> 32) + 1));
  }

  // Takes the symbol and gives 0 if it is that of these chances. Otherwise -1 or 1 says where it
  // is.
  int TrySpan(uint64_t begin, uint64_t end) {
    const uint64_t start = PartOfRange(range_, begin);
    const uint64_t stop = PartOfRange(range_, end);
    if (code_ < start) return -1;
    if (code_ >= stop && stop < range_) return 1;
    Narrow(start, stop - start);
    return 0;
  }

  uint64_t Raw(int count) {
    uint64_t bits = 0;
    for (int done = 0; done < count; done += kMaxRawBits) {
      const int part = std::min(count - done, kMaxRawBits);
      const uint64_t width = range_ >> part;
      const uint64_t value = std::min(code_ / width, (uint64_t{1} << part) - 1);
      Narrow(value * width, width);
      bits |= value << done;
    }
    return bits;
  }

  template <int kDepth>
  uint64_t Number(NumberModel<kDepth>& model) {
    size_t node = 1;
    for (int level = 0; level < kDepth; ++level)
      node = 2 * node + (Bit(model.length[node]) ? 1 : 0);
    const int rest = static_cast<int>(node - model.length.size());
    if (rest == 0) return 1;
    const uint64_t high = Bit(model.second_bit[rest]) ? 3 : 2;
    return high << (rest - 1) | Raw(rest - 1);
  }

  bool overrun() const { return position_ > bytes_.size(); }
  bool used_exactly() const { return position_ == bytes_.size(); }
  // After the last symbol: the length that AppendShortest gave, and whether these are its bytes.
  size_t ShortestBytes() const { return position_ - sizeof(code_) + ClosingBytes(range_); }
  bool EndsShortest() const {
    const uint64_t unit = (UINT64_MAX >> (8 * ClosingBytes(range_))) + 1;
    return code_ - (last_words_ & (unit - 1)) < unit;
  }

 private:
  uint64_t NextWord() {
    uint32_t word = 0;
    if (position_ + sizeof(word) <= bytes_.size()) {
      std::memcpy(&word, bytes_.data() + position_, sizeof(word));
    } else if (position_ < bytes_.size()) {
      std::memcpy(&word, bytes_.data() + position_, bytes_.size() - position_);
    }
    position_ += sizeof(word);
    if constexpr (kOrder == std::endian::big) word = __builtin_bswap32(word);
    last_words_ = last_words_ << 32 | word;
    return word;
  }

  void Narrow(uint64_t start, uint64_t width) {
    code_ -= start;
    range_ = width;
    if (range_ >> 32 != 0) return;
    code_ = code_ << 32 | NextWord();
    range_ <<= 32;
  }

  std::string_view bytes_;
  size_t position_ = 0;
  uint64_t last_words_ = 0;
  uint64_t code_ = 0;
  uint64_t range_ = UINT64_MAX;
};

using RangeDecoder = BasicRangeDecoder<std::endian::little>;

}  // namespace gradwire
