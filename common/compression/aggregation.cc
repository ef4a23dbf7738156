#include "common/compression/aggregation.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>

#include "common/tensor/kernels.h"

namespace gradwire {
namespace {

bool AllAbsent(std::span<const Contribution> parts) {
  return std::ranges::all_of(parts, [](const Contribution& part) { return part.tensor->absent(); });
}

// Merges the lists a window at a time, starting each window at the lowest index not yet summed.
SparseForm SparseMean(std::span<const Contribution> parts, double total_weight) {
  constexpr size_t kWindow = 16384;
  struct Cursor {
    const SparseForm* list;
    double weight;
    size_t next;
  };
  std::vector<Cursor> cursors;
  uint64_t begin = UINT64_MAX;
  for (const Contribution& part : parts) {
    const auto* list = std::get_if<SparseForm>(&part.tensor->form);
    if (list == nullptr || list->indices.empty()) continue;
    cursors.push_back({list, part.weight, 0});
    begin = std::min<uint64_t>(begin, list->indices[0]);
  }
  SparseForm mean;
  std::vector<double> sums(std::min(kWindow, parts[0].tensor->size));
  std::array<uint64_t, kWindow / 64> touched = {};
  while (begin != UINT64_MAX) {
    uint64_t next_begin = UINT64_MAX;
    for (auto& [list, weight, next] : cursors) {
      for (; next < list->indices.size() && list->indices[next] < begin + kWindow; ++next) {
        const size_t offset = list->indices[next] - begin;
        sums[offset] += weight * list->values[next];
        touched[offset / 64] |= uint64_t{1} << (offset % 64);
      }
      if (next < list->indices.size()) {
        next_begin = std::min<uint64_t>(next_begin, list->indices[next]);
      }
    }
    for (uint32_t offset : SetBits(touched)) {
      const auto value = static_cast<float>(std::exchange(sums[offset], 0) / total_weight);
      if (value == 0) continue;
      mean.indices.push_back(static_cast<uint32_t>(begin + offset));
      mean.values.push_back(value);
    }
    touched = {};
    begin = next_begin;
  }
  return mean;
}

Tensor DenseMean(std::span<const Contribution> parts, double total_weight, DType dtype) {
  Tensor mean(parts[0].tensor->size, dtype);
  std::array<double, kBlockSize> block;
  for (size_t begin = 0; begin < mean.size(); begin += kBlockSize) {
    const std::span sums(block.data(), std::min(kBlockSize, mean.size() - begin));
    const auto sum = [&](double scale) {
      std::ranges::fill(sums, 0.0);
      for (const Contribution& part : parts) {
        AddTo(*part.tensor, part.weight * scale, MutableView(sums), begin);
      }
    };
    sum(1);
    for (double& x : sums) x /= total_weight;
    // A sum of float64 values can overflow although their mean cannot.
    if (dtype == DType::kFloat64 && !std::isfinite(Peak(View(sums)))) {
      sum(1 / total_weight);
      for (double& x : sums) x = std::clamp(x, -DBL_MAX, DBL_MAX);
    }
    Convert(View(sums), mean.mutable_view().Slice(begin, sums.size()));
  }
  return mean;
}

SignForm SignsOfAnyForm(const CompressedTensor& tensor) {
  std::vector<float> values(tensor.size);
  Expand(tensor, MutableView(values));
  return SignsOf(values, 1);
}

}  // namespace

CompressedTensor WeightedMean(std::span<const Contribution> parts, DType dtype) {
  const size_t size = parts[0].tensor->size;
  if (AllAbsent(parts)) return {size, AbsentForm{}};
  double total_weight = 0;
  bool sparse = true;
  for (const Contribution& part : parts) {
    total_weight += part.weight;
    sparse &= part.tensor->absent() || std::holds_alternative<SparseForm>(part.tensor->form);
  }
  if (sparse) return {size, SparseMean(parts, total_weight)};
  return OwningDense(DenseMean(parts, total_weight, dtype));
}

CompressedTensor MajorityVote(std::span<const Contribution> parts) {
  const size_t size = parts[0].tensor->size;
  if (AllAbsent(parts)) return {size, AbsentForm{}};
  std::vector<float> votes(size);
  double rate_sum = 0;
  double voters = 0;
  for (const Contribution& part : parts) {
    const double rate = Peak(*part.tensor);
    if (rate == 0) continue;
    rate_sum += rate;
    voters += 1;
    const auto add = [&](const SignForm& signs) {
      kernels::AddSigns(votes, 1, signs.nonzero.data(), signs.negative.data());
    };
    if (const auto* signs = std::get_if<SignForm>(&part.tensor->form)) {
      add(*signs);
    } else {
      add(SignsOfAnyForm(*part.tensor));
    }
  }
  const float rate = voters > 0 ? static_cast<float>(rate_sum / voters) : 0;
  if (rate == 0) return {size, SparseForm{}};
  return {size, SignsOf(votes, rate)};
}

}  // namespace gradwire
