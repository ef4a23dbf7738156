// Spreading a pass over a large tensor across threads.
#pragma once

#include <algorithm>
#include <thread>
#include <vector>

#include "gradwire/tensor.h"

namespace gradwire {

// How many parts a pass over `size` entries is worth cutting into. Starting a thread costs as much
// as reading a few hundred thousand.
inline size_t PartsFor(size_t size, int threads) {
  constexpr size_t kLeastEntriesInPart = size_t{1} << 21;
  return std::clamp<size_t>(size / kLeastEntriesInPart, 1, std::max(threads, 1));
}

// Calls `work(part, begin, end)` for each part at the same time. Parts begin at whole blocks.
template <typename Work>
void ForEachPart(size_t size, size_t parts, Work work) {
  const auto start = [&](size_t part) {
    return part == parts ? size : size / kBlockSize * part / parts * kBlockSize;
  };
  std::vector<std::jthread> helpers;
  for (size_t part = 1; part < parts; ++part) {
    helpers.emplace_back([&, part] { work(part, start(part), start(part + 1)); });
  }
  work(0, 0, start(1));
}

}  // namespace gradwire
