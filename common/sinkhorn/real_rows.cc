#include "common/sinkhorn/real_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/sinkhorn/rank_rows.h"

namespace gradwire::sinkhorn {

RealRows::RealRows(TensorView logits, size_t experts) : logits_(logits), experts_(experts) {
  const auto masked = [](double logit) { return logit < -kMaxLogit; };
  std::vector<double> row(experts);
  for (size_t i = 0; i < logits.size / experts; ++i) {
    const TensorView own = Row(logits, i);
    // The first logit settles it for nearly every real token.
    if (float first = 0; own.dtype == DType::kFloat32) {
      std::memcpy(&first, own.data, sizeof(first));
      if (!masked(first)) continue;
    }
    Convert(own.Slice(0, 1), MutableView(row).Slice(0, 1));
    if (!masked(row[0])) continue;
    Convert(own, MutableView(row));
    if (std::ranges::all_of(row, masked)) padding_.push_back(i);
  }
  if (padding_.empty()) return;
  Gather(logits,
         gathered_.emplace(logits.size - padding_.size() * experts, logits.dtype).mutable_view());
}

void RealRows::Gather(TensorView all, MutableTensorView real) const {
  size_t begin = 0;
  for (size_t passed = 0; passed <= padding_.size(); ++passed) {
    const size_t end = passed < padding_.size() ? padding_[passed] * experts_ : all.size;
    Convert(all.Slice(begin, end - begin), real.Slice(begin - passed * experts_, end - begin));
    begin = end + experts_;
  }
}

std::vector<double> RealRows::Gather(TensorView all) const {
  std::vector<double> real(logits().size);
  Gather(all, MutableView(real));
  return real;
}

// From the end, so that no row is overwritten before it has moved.
void RealRows::Scatter(TensorView real, double padding, MutableTensorView all) const {
  const std::vector<double> padding_row(experts_, padding);
  size_t end = all.size;
  for (size_t before = padding_.size(); before > 0; --before) {
    const size_t begin = (padding_[before - 1] + 1) * experts_;
    Convert(real.Slice(begin - before * experts_, end - begin), all.Slice(begin, end - begin));
    end = begin - experts_;
    Convert(View(padding_row), all.Slice(end, experts_));
  }
  if (real.data != all.data) Convert(real.Slice(0, end), all.Slice(0, end));
}

}  // namespace gradwire::sinkhorn
