#include "worker/client/exchange/device_vectors.h"

#include <cmath>
#include <numeric>

namespace gradwire::client {

Entries EntriesOf(const CompressedTensor& tensor, DType dtype, double factor) {
  if (const auto* signs = std::get_if<SignForm>(&tensor.form))
    return EntriesOf({tensor.size, ToSparse(*signs)}, dtype, factor);
  const auto* sparse = std::get_if<SparseForm>(&tensor.form);
  const TensorView values =
      sparse != nullptr ? View(sparse->values) : std::get<DenseForm>(tensor.form).values;
  Entries entries = {sparse != nullptr ? Indices(sparse->indices) : std::nullopt,
                     Tensor(values.size, dtype)};
  if (factor == 1) {
    Convert(values, entries.values.mutable_view());
  } else {
    AddTo({values.size, DenseForm{values, nullptr}}, factor, entries.values.mutable_view());
  }
  return entries;
}

std::vector<Entries> DeviceVectors::Run() {
  if (orders_.empty()) return {};
  return device_->Run(std::exchange(orders_, {}));
}

DType DeviceVectors::TypeOf(size_t tensor, Vector vector) const {
  const bool unsent = vector == Vector::kResidual || vector == Vector::kMomentum;
  return unsent ? DType::kFloat32 : HeldAs(layout_[tensor].dtype);
}

void DeviceVectors::Add(size_t tensor, Vector vector, const CompressedTensor& addend,
                        double factor) {
  if (addend.absent()) return;
  Order(tensor, operation::Add{vector, EntriesOf(addend, TypeOf(tensor, vector), factor)});
  if (!std::holds_alternative<SparseForm>(addend.form)) Run();
}

void DeviceVectors::Put(size_t tensor, Vector vector, TensorView values) {
  const CompressedTensor dense = {values.size, DenseForm{values, nullptr}};
  RunNow(tensor, operation::Put{vector, EntriesOf(dense, TypeOf(tensor, vector))});
}

void DeviceVectors::PutZeros(size_t tensor, Vector vector, std::vector<uint32_t> indices) {
  Tensor zeros(indices.size(), TypeOf(tensor, vector));
  Order(tensor, operation::Put{vector, {std::move(indices), std::move(zeros)}});
}

Tensor DeviceVectors::Read(size_t tensor, Vector vector) {
  Order(tensor, operation::Read{vector, 0, layout_[tensor].size()});
  return std::move(Run().at(0).values);
}

std::vector<double> DeviceVectors::Peaks(std::span<const size_t> tensors, Vector vector) {
  for (const size_t i : tensors) Order(i, operation::Peak{vector});
  std::vector<double> peaks;
  for (const Entries& shards : Run()) {
    const double peak = Peak(shards.values.view());
    peaks.push_back(std::isnan(peak) ? INFINITY : peak);
  }
  return peaks;
}

std::vector<double> DeviceVectors::SquaredNorms(std::span<const size_t> tensors, Vector vector) {
  for (const size_t i : tensors) Order(i, operation::SquaredNorm{vector});
  std::vector<double> norms;
  for (const Entries& answer : Run()) {
    std::vector<double> shards(answer.values.size());
    Convert(answer.values.view(), MutableView(shards));
    norms.push_back(std::accumulate(shards.begin(), shards.end(), 0.0));
  }
  return norms;
}

}  // namespace gradwire::client
