#include "common/round/candidates.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace gradwire {

size_t FirstAsk(size_t k, size_t holders) { return std::min(k, 3 * k / (2 * holders) + 32); }

// A holder that has listed all that it was asked for has left out only what comes after its last.
bool HoldLargest(const SparseForm& listed, size_t asked, size_t k,
                 absl::FunctionRef<size_t(uint32_t index)> holder_of) {
  if (asked >= k) return true;
  // Selection prefers the larger magnitude, and then the lower index.
  using Precedence = std::pair<float, int64_t>;
  const auto precedence = [&](size_t i) {
    return Precedence(std::fabs(listed.values[i]), -int64_t{listed.indices[i]});
  };
  struct List {
    size_t entries = 0;
    Precedence last = {INFINITY, 0};
  };
  std::vector<List> lists;
  for (size_t i = 0; i < listed.indices.size(); ++i) {
    const size_t holder = holder_of(listed.indices[i]);
    lists.resize(std::max(lists.size(), holder + 1));
    lists[holder] = {lists[holder].entries + 1, std::min(lists[holder].last, precedence(i))};
  }
  Precedence first_cut = {0, 0};
  for (const List& list : lists) {
    if (list.entries >= asked) first_cut = std::max(first_cut, list.last);
  }
  size_t certain = 0;
  for (size_t i = 0; i < listed.indices.size(); ++i) certain += precedence(i) >= first_cut ? 1 : 0;
  return first_cut.first == 0 || certain >= k;
}

CompressedTensor SelectAmong(SparseForm listed, size_t size, Compressor compressor,
                             RoundSettings settings) {
  const size_t entries = listed.values.size();
  if (entries == 0) return {size, SparseForm{}};
  const size_t count = std::min(entries, EntriesToKeep(size, settings.density));
  settings.density = static_cast<double>(count) / static_cast<double>(entries);
  compressor.sample_fraction = 1;
  CompressedTensor sent =
      MethodOf(compressor)
          .compress({.size = entries, .residual = listed.values}, compressor, settings);
  for (uint32_t& index : std::get<SparseForm>(sent.form).indices) index = listed.indices[index];
  sent.size = size;
  return sent;
}

}  // namespace gradwire
