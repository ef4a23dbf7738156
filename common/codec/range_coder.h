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

class RangeEncoder {
 public:
  void Bit(BitModel& model, bool bit) {
    const uint64_t bound = (range_ >> 16) * model.zero();
    Narrow(bit ? bound : 0, bit ? range_ - bound : bound);
    model.Update(bit);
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

 private:
  void Narrow(uint64_t start, uint64_t width) {
    low_ += start;
    if (low_ < start) {
      for (auto word = words_.rbegin(); ++*word == 0;) ++word;
    }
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
class RangeDecoder {
 public:
  explicit RangeDecoder(std::string_view bytes) : bytes_(bytes) {
    code_ = NextWord() << 32;
    code_ |= NextWord();
  }

  bool Bit(BitModel& model) {
    const uint64_t bound = (range_ >> 16) * model.zero();
    const bool bit = code_ >= bound;
    Narrow(bit ? bound : 0, bit ? range_ - bound : bound);
    model.Update(bit);
    return bit;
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

 private:
  uint64_t NextWord() {
    uint32_t word = 0;
    if (position_ + sizeof(word) <= bytes_.size())
      std::memcpy(&word, bytes_.data() + position_, sizeof(word));
    position_ += sizeof(word);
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
  uint64_t code_ = 0;
  uint64_t range_ = UINT64_MAX;
};

}  // namespace gradwire
