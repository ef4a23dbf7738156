// A decoder written from docs/wire-format.md alone, one bit at a time. It shares no code with the
// real one, and expects valid input.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace gradwire {

class SlowDecoder {
 public:
  explicit SlowDecoder(std::string payload) : bytes_(std::move(payload)) {
    if (Bits(8) != 1) throw std::runtime_error("unknown version");
  }

  bool at_end() const { return position_ == 8 * bytes_.size(); }

  // Nothing for an absent tensor.
  std::optional<std::vector<double>> Record(size_t size) {
    const uint64_t tag = Bits(8);
    if (tag == 0) return std::nullopt;
    std::vector<double> entries(size);
    if (tag == 1) return entries;
    const uint64_t values = tag / 32;
    const uint64_t positions = tag % 32;
    const uint64_t b = positions == 29 ? Bits(8) : positions;
    const uint64_t count = positions <= 27 || positions == 29 ? Varint() : 0;
    const double small = values >= 4 ? Float32() : 0;
    const double large = values == 5 ? Float32() : 0;

    std::vector<bool> sent(size, positions == 29 || positions == 31);
    for (uint64_t i = 0, index = 0; i < count; ++i, ++index) {
      while (Bits(1) == 0) index += uint64_t{1} << b;
      index += Bits(b);
      sent.at(index) = positions != 29;
    }
    std::vector<bool> has_zero((size + 3) / 4);
    for (size_t i = 0; positions == 28 && i < has_zero.size(); ++i) has_zero[i] = Bits(1) == 1;
    for (size_t i = 0; positions == 28 && i < size; ++i) sent[i] = !has_zero[i / 4] || Bits(1) == 1;
    for (size_t i = 0; positions == 30 && i < size; ++i) sent[i] = Bits(1) == 1;
    if (values < 4) Align();
    for (size_t i = 0; i < size; ++i) {
      if (sent[i]) entries[i] = Value(values, small, large);
    }
    Align();
    return entries;
  }

 private:
  double Value(uint64_t coding, double small, double large) {
    if (coding == 1) return Float32();
    if (coding == 2) return std::bit_cast<double>(Bits(64));
    if (coding == 3) return std::bit_cast<float>(static_cast<uint32_t>(Bits(16) << 16));
    const double sign = Bits(1) == 1 ? -1 : 1;
    return sign * (coding == 5 && Bits(1) == 1 ? large : small);
  }

  uint64_t Bits(uint64_t count) {
    uint64_t value = 0;
    for (uint64_t i = 0; i < count; ++i, ++position_) {
      const uint64_t byte = static_cast<unsigned char>(bytes_.at(position_ / 8));
      value |= (byte >> position_ % 8 & 1) << i;
    }
    return value;
  }

  uint64_t Varint() {
    const uint64_t low = Bits(7);
    return Bits(1) == 1 ? low + 128 * Varint() : low;
  }

  double Float32() { return std::bit_cast<float>(static_cast<uint32_t>(Bits(32))); }

  void Align() {
    if (Bits((8 - position_ % 8) % 8) != 0) throw std::runtime_error("padding is not zero");
  }

  std::string bytes_;
  size_t position_ = 0;
};

}  // namespace gradwire
