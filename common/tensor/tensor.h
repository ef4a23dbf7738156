// A flat array that owns its numbers.
#pragma once

#include <cstddef>
#include <vector>

#include "common/tensor/huge_pages.h"
#include "gradwire/tensor.h"

namespace gradwire {

class Tensor {
 public:
  Tensor() = default;
  // `size` zeros.
  Tensor(size_t size, DType dtype)
      : bytes_(ZerosInHugePages<std::byte>(size * ByteWidth(dtype))), size_(size), dtype_(dtype) {}

  TensorView view() const { return {bytes_.data(), size_, dtype_}; }
  MutableTensorView mutable_view() { return {bytes_.data(), size_, dtype_}; }
  size_t size() const { return size_; }

 private:
  std::vector<std::byte> bytes_;
  size_t size_ = 0;
  DType dtype_ = DType::kFloat32;
};

}  // namespace gradwire
