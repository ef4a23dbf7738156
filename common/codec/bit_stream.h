// Bit streams, least significant bit first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "absl/log/check.h"
#include "absl/strings/resize_and_overwrite.h"
#include "common/base/buffer_pool.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire {

constexpr uint64_t LowBits(size_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}
constexpr uint64_t BytesForBits(uint64_t bits) { return (bits + 7) / 8; }
constexpr size_t WordsForBits(size_t bits) { return (bits + 63) / 64; }
constexpr uint64_t LastWordMask(size_t bits) { return LowBits((bits + 63) % 64 + 1); }

// Appends exactly `total_bits` to a string, padded with zeros to a whole byte. The string is
// complete once the writer is destroyed, and must not be touched before.
class BitWriter {
 public:
  BitWriter(uint64_t total_bits, std::string& out)
      : out_(out), position_(out.size() * 8), end_(position_ + total_bits) {
    GrowReusing(out, BytesForBits(end_) + sizeof(uint64_t));
    // Every byte is about to be written, so none is cleared first.
    absl::StringResizeAndOverwrite(out, BytesForBits(end_) + sizeof(uint64_t),
                                   [](char* /*bytes*/, size_t size) { return size; });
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
    char* const to = data_ + position_ / 8;
    partial_byte_ = word >> ((used + count) & ~size_t{7});
    position_ += count;
    std::memcpy(to, &word, sizeof(word));
  }

  // The bits of a bitmap that another selects.
  void PutSelected(std::span<const uint64_t> words, kernels::Masks masks) {
    position_ = kernels::PutBits(words, masks, data_, position_);
    partial_byte_ = static_cast<uint8_t>(data_[position_ / 8]);
  }

  // Those of the first `size` bits that `mask` selects in each word. Requires a size above 0.
  void PutEach(std::span<const uint64_t> words, size_t size, uint64_t mask) {
    PutSelected(words.first(words.size() - 1), {&mask, 0});
    mask &= LastWordMask(size);
    PutSelected(words.last(1), {&mask});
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

  // The reverses of BitWriter's PutSelected and PutEach.
  void GetSelected(std::span<uint64_t> words, kernels::Masks masks) {
    position_ = kernels::GetBits(words, masks, bytes_, position_);
  }
  void GetEach(std::span<uint64_t> words, size_t size, uint64_t mask) {
    GetSelected(words.first(words.size() - 1), {&mask, 0});
    mask &= LastWordMask(size);
    GetSelected(words.last(1), {&mask});
  }

  uint64_t position() const { return position_; }
  bool overrun() const { return position_ > bytes_.size() * 8; }
  uint64_t remaining_bits() const { return overrun() ? 0 : bytes_.size() * 8 - position_; }

 private:
  std::string_view bytes_;
  uint64_t position_ = 0;
};

}  // namespace gradwire
