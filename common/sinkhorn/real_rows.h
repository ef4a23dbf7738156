// One problem's logits without its padding. A token is padding if every expert is masked for it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/tensor/tensor.h"

namespace gradwire::sinkhorn {

// Without padding, nothing is copied.
class RealRows {
 public:
  RealRows(TensorView logits, size_t experts);

  TensorView logits() const { return gathered_ ? gathered_->view() : logits_; }
  size_t rows() const { return logits().size / experts_; }

  // The real rows of a matrix that has the logits' shape.
  std::vector<double> Gather(TensorView all) const;
  // The reverse. `real` may be the start of `all`.
  void Scatter(TensorView real, double padding, MutableTensorView all) const;

 private:
  TensorView Row(TensorView matrix, size_t row) const {
    return matrix.Slice(row * experts_, experts_);
  }
  void Gather(TensorView all, MutableTensorView real) const;

  TensorView logits_;
  size_t experts_;
  std::vector<size_t> padding_;  // Ascending.
  std::optional<Tensor> gathered_;
};

}  // namespace gradwire::sinkhorn
