// Memory for weights and residuals. Sparse rounds touch them at random, and with small pages nearly
// every touch of a large one would also miss the TLB.
#pragma once

#include <sys/mman.h>

#include <bit>
#include <cstdint>
#include <vector>

namespace gradwire {

// `size` zeros, in huge pages if the system has them.
template <typename T>
std::vector<T> ZerosInHugePages(size_t size) {
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  std::vector<T> zeros;
  zeros.reserve(size);
  const auto address = std::bit_cast<uintptr_t>(zeros.data());
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + size * sizeof(T)) / kHugePage * kHugePage;
  if (begin < end) madvise(std::bit_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  zeros.resize(size);
  return zeros;
}

}  // namespace gradwire
