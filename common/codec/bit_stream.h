// Bit streams, least significant bit first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "absl/log/check.h"

namespace gradwire {

constexpr uint64_t LowBits(size_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}
constexpr uint64_t BytesForBits(uint64_t bits) { return (bits + 7) / 8; }
constexpr size_t WordsForBits(size_t bits) { return (bits + 63) / 64; }

// Appends exactly `total_bits` to a string, padded with zeros to a whole byte. The string is
// complete once the writer is destroyed, and must not be touched before.
class BitWriter {
 public:
  BitWriter(uint64_t total_bits, std::string& out)
      : out_(out), position_(out.size() * 8), end_(position_ + total_bits) {
    out.resize(BytesForBits(end_) + sizeof(uint64_t));
    data_ = out.data();
  }
  BitWriter(const BitWriter&) = delete;
  BitWriter& operator=(const BitWriter&) = delete;
  ~BitWriter() {
    CHECK_EQ(position_, end_);
    out_.resize(BytesForBits(end_));
  }

  static constexpr size_t kMaxBits = 56;

  // Requires count <= kMaxBits and no bit of `bits` set beyond `count`.
  void Put(uint64_t bits, size_t count) {
    const size_t used = position_ % 8;
    const uint64_t word = partial_byte_ | (bits << used);
    std::memcpy(data_ + position_ / 8, &word, sizeof(word));
    partial_byte_ = word >> ((used + count) & ~size_t{7});
    position_ += count;
  }

  // Like Put, for up to 64 bits.
  void PutWord(uint64_t bits, size_t count) {
    const size_t low = std::min<size_t>(count, 32);
    Put(bits & LowBits(32), low);
    Put(bits >> 32, count - low);
  }

 private:
  std::string& out_;
  char* data_ = nullptr;
  uint64_t position_;
  uint64_t end_;
  uint64_t partial_byte_ = 0;
};

// Reads zeros beyond the end, so that hot loops need not check; callers ask overrun() afterwards.
class BitReader {
 public:
  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  static constexpr size_t kPeekBits = 56;

  uint64_t Peek() const {
    const uint64_t byte = position_ / 8;
    uint64_t word = 0;
    if (byte + sizeof(word) <= bytes_.size()) {
      std::memcpy(&word, bytes_.data() + byte, sizeof(word));
    } else if (byte < bytes_.size()) {
      std::memcpy(&word, bytes_.data() + byte, bytes_.size() - byte);
    }
    return (word >> (position_ % 8)) & LowBits(kPeekBits);
  }

  void Skip(size_t count) { position_ += count; }

  // Requires count <= kPeekBits.
  uint64_t Get(size_t count) {
    const uint64_t bits = Peek() & LowBits(count);
    Skip(count);
    return bits;
  }

  // Like Get, for up to 64 bits.
  uint64_t GetWord(size_t count) {
    const size_t low = std::min<size_t>(count, 32);
    const uint64_t bits = Get(low);
    return bits | (Get(count - low) << 32);
  }

  uint64_t position() const { return position_; }
  bool overrun() const { return position_ > bytes_.size() * 8; }
  uint64_t remaining_bits() const { return overrun() ? 0 : bytes_.size() * 8 - position_; }

 private:
  std::string_view bytes_;
  uint64_t position_ = 0;
};

}  // namespace gradwire
