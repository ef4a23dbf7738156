// A Device in the terms of the codec. It gathers operations into batches, because each batch costs
// a sharded site a message.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "common/codec/compressed_tensor.h"
#include "worker/client/exchange/device.h"

namespace gradwire::client {

// The entries times `factor`, as values of that type. Requires a tensor that is not absent.
Entries EntriesOf(const CompressedTensor& tensor, DType dtype, double factor = 1);

// Not thread-safe.
class DeviceVectors {
 public:
  // `layout` outlives it.
  DeviceVectors(const Layout& layout, std::unique_ptr<Device> device)
      : layout_(layout), device_(std::move(device)) {}

  bool sharded() const { return device_->sharded(); }

  // Nothing need happen until Run, which gives the answers.
  template <typename Operation>
  void Order(size_t tensor, Operation operation) {
    orders_.push_back({tensor, std::move(operation)});
  }
  std::vector<Entries> Run();
  // For an operation as large as its tensor, of which no two are to be in memory together.
  template <typename Operation>
  void RunNow(size_t tensor, Operation operation) {
    Order(tensor, std::move(operation));
    Run();
  }

  // vector += factor * tensor
  void Add(size_t tensor, Vector vector, const CompressedTensor& addend, double factor);
  void Put(size_t tensor, Vector vector, TensorView values);
  void PutZeros(size_t tensor, Vector vector, std::vector<uint32_t> indices);

  // These run what has been ordered, of which nothing may have an answer.
  //
  // Empty for a vector that was never written.
  Tensor Read(size_t tensor, Vector vector);
  // The largest magnitudes, which are infinite where a value is not finite.
  std::vector<double> Peaks(std::span<const size_t> tensors, Vector vector);
  std::vector<double> SquaredNorms(std::span<const size_t> tensors, Vector vector);

  // It must not be used afterwards.
  std::unique_ptr<Device> TakeDevice() { return std::move(device_); }

 private:
  DType TypeOf(size_t tensor, Vector vector) const;

  const Layout& layout_;
  std::unique_ptr<Device> device_;
  std::vector<Device::Order> orders_;
};

}  // namespace gradwire::client
