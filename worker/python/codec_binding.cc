#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "common/base/errors.h"
#include "common/compression/bit_counts.h"
#include "common/compression/encoded_tensor.h"
#include "common/compression/error_feedback.h"
#include "pybind11/native_enum.h"
#include "worker/python/binding.h"

namespace gradwire::python {
namespace {

using Shape = std::vector<int64_t>;

// Encodes what `compress` gives straight into a Python object.
template <typename Compress>
py::bytes EncodeAsBytes(const Shape& shape, DType dtype, Compress compress) {
  Check(ValidateShape(shape));
  py::bytes bytes;
  Check(Unlocked([&] {
    const absl::StatusOr<CompressedTensor> tensor = compress();
    if (!tensor.ok()) return tensor.status();
    EncodeTensor(*tensor, shape, dtype, [&](size_t size) {
      const py::gil_scoped_acquire acquire;
      bytes = py::bytes(nullptr, size);
      return PyBytes_AsString(bytes.ptr());
    });
    return absl::OkStatus();
  }));
  return bytes;
}

py::bytes Encode(MutableTensorView values, const Shape& shape, const Compressor& compressor) {
  return EncodeAsBytes(shape, values.dtype,
                       [&] { return InContext("tensor", CompressOnce(values, compressor)); });
}

// `allocate(shape, dtype)` gives the view to decode into.
void Decode(const py::buffer& data, const py::function& allocate) {
  const py::buffer_info info = data.request();
  const std::string_view bytes = BytesOf(info);
  const DecodedTensor decoded = Check(Unlocked([&] { return DecodeTensor(bytes); }));
  const auto out = allocate(decoded.spec.shape, decoded.spec.dtype).cast<MutableTensorView>();
  Check(CheckFits(decoded.spec, out));
  Unlocked([&] { Expand(decoded.tensor, out); });
}

py::object CountNominalBits(MutableTensorView values, const Compressor& compressor, bool estimate) {
  const CompressedTensor tensor =
      Check(InContext("tensor", Unlocked([&] { return CompressOnce(values, Dense()); })));
  if (estimate && compressor.method == Method::kStc) {
    return py::float_(
        Unlocked([&] { return EstimatedStcBits(NonzeroIndices(tensor).size(), tensor.size); }));
  }
  return py::int_(Unlocked([&] { return NominalBits(tensor, compressor.method); }));
}

py::bytes EncodeWithFeedback(ErrorFeedback& feedback, MutableTensorView values, const Shape& shape,
                             double density, uint64_t seed, int threads) {
  const RoundSettings round = {density, seed, LargestFinite(values.dtype), 1, threads};
  return EncodeAsBytes(shape, values.dtype,
                       [&] { return InContext("update", feedback.Compress({values}, round)); });
}

}  // namespace

void BindCodec(py::module_& module) {
  py::native_enum<DType>(module, "DType", "enum.Enum")
      .value("float32", DType::kFloat32)
      .value("float64", DType::kFloat64)
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("int64", DType::kInt64)
      .finalize();
  py::class_<MutableTensorView>(module, "View")
      .def(py::init([](uintptr_t address, size_t size, DType dtype) {
        return MutableTensorView{std::bit_cast<void*>(address), size, dtype};
      }));
  py::class_<Compressor>(module, "Compressor")
      .def(py::init([](std::string_view method, double density, double sample_fraction,
                       int value_bits, double momentum, double clip_norm, int64_t warmup_rounds) {
             const Compressor compressor = {Check(ParseMethod(method)),
                                            density,
                                            sample_fraction,
                                            value_bits,
                                            momentum,
                                            clip_norm,
                                            warmup_rounds};
             Check(Validate(compressor));
             return compressor;
           }),
           py::arg("method"), py::arg("density") = 1, py::arg("sample_fraction") = 1,
           py::arg("value_bits") = 32, py::arg("momentum") = 0, py::arg("clip_norm") = 0,
           py::arg("warmup_rounds") = 0)
      .def_readonly("density", &Compressor::density)
      .def_readonly("momentum", &Compressor::momentum);
  module.def("encode", Encode);
  module.def("decode", Decode);
  module.def("nominal_bits", CountNominalBits);
  py::class_<ErrorFeedback>(module, "ErrorFeedback")
      .def(py::init<const Compressor&, size_t>())
      .def("encode", EncodeWithFeedback)
      .def("residual", [](const ErrorFeedback& feedback) {
        return py::bytes(View(feedback.residual()).bytes());
      });
}

}  // namespace gradwire::python
