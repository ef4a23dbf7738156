// Seeded random numbers that are the same on every platform and in every release, which the
// standard library's distributions are not.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <utility>

namespace gradwire {

// An unpredictable number that is never 0, for telling processes and jobs apart.
inline uint64_t RandomId() {
  std::random_device device;
  return uint64_t{device()} << 32 | device() | 1;
}

// The SplitMix64 generator.
class SeededRandom {
 public:
  explicit SeededRandom(uint64_t seed) : state_(seed) {}
  // An independent sequence for each pair.
  SeededRandom(uint64_t seed, uint64_t stream) : state_(SeededRandom(seed).Next() ^ stream) {
    state_ = Next();
  }

  uint64_t Next() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  // A number in [0, bound), biased by at most bound / 2^64.
  uint64_t Below(uint64_t bound) {
    return static_cast<uint64_t>((static_cast<__uint128_t>(Next()) * bound) >> 64);
  }

  // A number in [0, 1).
  double Uniform() { return static_cast<double>(Next() >> 11) * 0x1p-53; }

  template <typename T>
  void Shuffle(std::span<T> items) {
    for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[Below(i)]);
  }

 private:
  uint64_t state_;
};

}  // namespace gradwire
