#include "common/round/aggregation.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <utility>

#include "common/tensor/kernels.h"

namespace gradwire {
namespace {

bool AllAbsent(std::span<const Contribution> parts) {
  return std::ranges::all_of(parts, [](const Contribution& part) { return part.tensor->absent(); });
}

// Sums for a short stretch of a tensor. Visiting them takes time in proportion to those touched.
class SumWindow {
 public:
  static constexpr size_t kSize = 32768;

  explicit SumWindow(size_t tensor_size) : sums_(std::min(kSize, tensor_size)) {}

  void Add(size_t offset, double value) {
    sums_[offset] += value;
    touched_[offset / 64] |= uint64_t{1} << (offset % 64);
    touched_words_[offset / 4096] |= uint64_t{1} << (offset / 64 % 64);
  }

  // Calls `visit(offset, sum)` in order, and leaves the window empty.
  template <typename Visit>
  void Drain(Visit visit) {
    for (size_t group = 0; group < touched_words_.size(); ++group) {
      // One loop over both levels, because the end of an inner one could not be predicted.
      for (uint64_t words = std::exchange(touched_words_[group], 0); words != 0;) {
        const size_t word = 64 * group + std::countr_zero(words);
        const size_t offset = 64 * word + std::countr_zero(touched_[word]);
        touched_[word] &= touched_[word] - 1;
        words &= words - (touched_[word] == 0 ? 1 : 0);
        visit(offset, std::exchange(sums_[offset], 0));
      }
    }
  }

 private:
  std::vector<double> sums_;
  std::array<uint64_t, kSize / 64> touched_ = {};
  std::array<uint64_t, kSize / 4096> touched_words_ = {};
};

// Merges the lists a window at a time, starting each window at the lowest index not yet summed.
SparseForm SparseMean(std::span<const Contribution> parts, double total_weight) {
  struct Cursor {
    std::span<const uint32_t> indices;
    std::span<const float> values;
    double weight;
    size_t next;
  };
  std::vector<Cursor> cursors;
  uint64_t begin = UINT64_MAX;
  size_t entries = 0;
  for (const Contribution& part : parts) {
    const auto* list = std::get_if<SparseForm>(&part.tensor->form);
    if (list == nullptr || list->indices.empty()) continue;
    cursors.push_back({list->indices, list->values, part.weight * part.scale, 0});
    entries += list->indices.size();
    begin = std::min<uint64_t>(begin, list->indices[0]);
  }
  SparseForm mean;
  mean.indices.reserve(std::min(entries, parts[0].tensor->size));
  mean.values.reserve(mean.indices.capacity());
  SumWindow window(parts[0].tensor->size);
  while (begin != UINT64_MAX) {
    uint64_t next_begin = UINT64_MAX;
    for (Cursor& cursor : cursors) {
      // Copies, which the compiler need not load again after each store to the window.
      auto [indices, values, weight, next] = cursor;
      const uint64_t end = begin + SumWindow::kSize;
      for (; next < indices.size() && indices[next] < end; ++next) {
        window.Add(indices[next] - begin, weight * values[next]);
      }
      if (next < indices.size()) next_begin = std::min<uint64_t>(next_begin, indices[next]);
      cursor.next = next;
    }
    window.Drain([&](size_t offset, double sum) {
      const auto value = static_cast<float>(sum / total_weight);
      if (value == 0) return;
      mean.indices.push_back(static_cast<uint32_t>(begin + offset));
      mean.values.push_back(value);
    });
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
        AddTo(*part.tensor, part.weight * part.scale * scale, MutableView(sums), begin);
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

void WeighEquallyWithoutExamples(std::span<Contribution> parts) {
  if (std::ranges::any_of(parts, [](const Contribution& part) { return part.weight > 0; })) return;
  for (Contribution& part : parts) part.weight = 1;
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

CompressedTensor MeanReplacement(std::span<const Contribution> all, const TensorSpec& spec) {
  std::vector<Contribution> parts;
  double unchanged_weight = 0;
  double total_weight = 0;
  for (const Contribution& part : all) {
    total_weight += part.weight;
    if (!part.tensor->replaces) {
      unchanged_weight += part.weight;
    } else if (part.weight > 0 || !IsFloat(spec.dtype)) {
      parts.push_back(part);
    }
  }
  if (parts.empty()) return {spec.size(), AbsentForm{}};
  if (!IsFloat(spec.dtype)) return *parts[0].tensor;
  const auto values = [](const Contribution& part) {
    return std::get<DenseForm>(part.tensor->form).values;
  };
  const auto as_first = [&](const Contribution& part) {
    return values(part).dtype == values(parts[0]).dtype &&
           values(part).bytes() == values(parts[0]).bytes();
  };
  // The mean of equal float64 values could be rounded to another.
  CompressedTensor mean = std::ranges::all_of(parts, as_first)
                              ? *parts[0].tensor
                              : WeightedMean(parts, HeldAs(spec.dtype));
  mean.replaces = true;
  mean.kept = std::min(unchanged_weight / total_weight, std::nextafter(1.0, 0.0));
  return mean;
}

float VoteRate(std::span<const double> magnitudes) {
  double sum = 0;
  double voters = 0;
  for (double magnitude : magnitudes) {
    sum += magnitude;
    voters += magnitude != 0 ? 1 : 0;
  }
  return voters > 0 ? static_cast<float>(sum / voters) : 0;
}

CompressedTensor MajorityVote(std::span<const Contribution> parts) {
  const size_t size = parts[0].tensor->size;
  if (AllAbsent(parts)) return {size, AbsentForm{}};
  std::vector<float> votes(size);
  std::vector<double> magnitudes;
  for (const Contribution& part : parts) {
    if (magnitudes.emplace_back(part.scale * Peak(*part.tensor)) == 0) continue;
    const auto add = [&](const SignForm& signs) {
      kernels::AddSigns(votes, 1, signs.nonzero.data(), signs.negative.data());
    };
    if (const auto* signs = std::get_if<SignForm>(&part.tensor->form)) {
      add(*signs);
    } else {
      add(SignsOfAnyForm(*part.tensor));
    }
  }
  const float rate = VoteRate(magnitudes);
  if (rate == 0) return {size, SparseForm{}};
  return {size, SignsOf(votes, rate)};
}

std::vector<CompressedTensor> Aggregate(std::span<const PushedTensors> pushes, const Layout& layout,
                                        Aggregation aggregation, std::span<const uint32_t> loaded) {
  std::vector<CompressedTensor> aggregate;
  std::vector<Contribution> parts;
  for (size_t i = 0; i < layout.size(); ++i) {
    const CompressedTensor nothing = {layout[i].size(), AbsentForm{}};
    const bool buffer = layout[i].role == Role::kBuffer;
    const auto replaces = [i](const PushedTensors& push) { return push.tensors[i].replaces; };
    const bool replaced =
        buffer ? std::ranges::any_of(pushes, replaces) : std::ranges::binary_search(loaded, i);
    parts.clear();
    for (const PushedTensors& push : pushes) {
      const auto weight = static_cast<double>(push.examples);
      if (!replaced) {
        parts.push_back({replaces(push) ? &nothing : &push.tensors[i], weight,
                         buffer ? push.buffer_scale : push.parameter_scale});
      } else if (replaces(push) ? push.buffer_scale == 1 : buffer && !push.tensors[i].absent()) {
        parts.push_back({&push.tensors[i], weight});
      }
    }
    WeighEquallyWithoutExamples(parts);
    const bool votes = aggregation == Aggregation::kVote && !buffer;
    aggregate.push_back(parts.empty() ? nothing
                        : replaced    ? MeanReplacement(parts, layout[i])
                        : votes       ? MajorityVote(parts)
                                      : WeightedMean(parts, HeldAs(layout[i].dtype)));
  }
  return aggregate;
}

}  // namespace gradwire
