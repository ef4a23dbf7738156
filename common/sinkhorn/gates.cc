#include <algorithm>
#include <cfloat>
#include <cmath>

#include "common/sinkhorn/route.h"

namespace gradwire::sinkhorn {
namespace {

// Calls `visit(token, gates)` with the gates that the token has for the experts of its slots, and
// for every other expert too if they are a softmax.
template <typename Visit>
void ForEachToken(const Logits& logits, std::span<const int64_t> experts, size_t k, Visit visit) {
  std::vector<double> row(logits.experts);
  for (size_t token = 0; token < logits.problems * logits.tokens; ++token) {
    Convert(logits.values.Slice(token * row.size(), row.size()), MutableView(row));
    if (k > 1) {
      // A row of padding has no finite peak, and gets zeros.
      const double peak = std::max(std::ranges::max(row), -DBL_MAX);
      double sum = 0;
      for (double& x : row) sum += x = std::exp(x - peak);
      for (double& x : row) x /= std::max(sum, 1.0);
    } else if (experts[token] != kDropped) {
      row[experts[token]] = 1 / (1 + std::exp(-row[experts[token]]));
    }
    visit(token, row);
  }
}

}  // namespace

void Gates(const Logits& logits, std::span<const int64_t> experts, size_t k,
           MutableTensorView gates) {
  std::vector<double> chosen(experts.size());
  ForEachToken(logits, experts, k, [&](size_t token, const std::vector<double>& row) {
    for (size_t slot = token * k; slot < (token + 1) * k; ++slot) {
      if (experts[slot] != kDropped) chosen[slot] = row[experts[slot]];
    }
  });
  Convert(View(chosen), gates);
}

void GatesBackward(const Logits& logits, std::span<const int64_t> experts, size_t k,
                   TensorView gate_gradient, MutableTensorView gradient) {
  std::vector<double> incoming(experts.size());
  Convert(gate_gradient, MutableView(incoming));
  std::vector<double> out(logits.experts);
  ForEachToken(logits, experts, k, [&](size_t token, const std::vector<double>& row) {
    std::ranges::fill(out, 0.0);
    double total = 0;
    for (size_t slot = token * k; slot < (token + 1) * k; ++slot) {
      if (experts[slot] == kDropped) continue;
      const double gate = row[experts[slot]];
      total += out[experts[slot]] = incoming[slot] * gate * (k == 1 ? 1 - gate : 1);
    }
    for (size_t j = 0; k > 1 && j < out.size(); ++j) out[j] -= row[j] * total;
    Convert(View(out), gradient.Slice(token * out.size(), out.size()));
  });
}

}  // namespace gradwire::sinkhorn
