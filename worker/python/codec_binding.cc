#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "common/base/errors.h"
#include "common/base/float_mode.h"
#include "common/compression/bit_counts.h"
#include "common/compression/encoded_tensor.h"
#include "common/compression/error_feedback.h"
#include "common/compression/settings.h"
#include "pybind11/native_enum.h"
#include "worker/python/binding.h"

namespace gradwire::python {
namespace {

using Shape = std::vector<int64_t>;

// Encodes what `compress` gives straight into a Python object.
template <typename Compress>
py::bytes EncodeAsBytes(const Shape& shape, DType dtype, Coding coding, Compress compress) {
  Check(ValidateShape(shape));
  py::bytes bytes;
  Check(Unlocked([&] {
    const absl::StatusOr<CompressedTensor> tensor = compress();
    if (!tensor.ok()) return tensor.status();
    EncodeTensor(*tensor, shape, dtype, coding, [&](size_t size) {
      const py::gil_scoped_acquire acquire;
      bytes = py::bytes(nullptr, size);
      return PyBytes_AsString(bytes.ptr());
    });
    return absl::OkStatus();
  }));
  return bytes;
}

py::bytes Encode(MutableTensorView values, const Shape& shape, const Compressor& compressor,
                 Coding coding) {
  return EncodeAsBytes(shape, values.dtype, coding,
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
  if (const auto formula = MethodOf(compressor).estimated_bits; estimate && formula != nullptr) {
    return py::float_(
        Unlocked([&] { return formula(NonzeroIndices(tensor).size(), tensor.size); }));
  }
  return py::int_(Unlocked([&] { return NominalBits(tensor, compressor.method); }));
}

py::bytes EncodeWithFeedback(ErrorFeedback& feedback, MutableTensorView values, const Shape& shape,
                             double density, uint64_t seed, int threads, Coding coding) {
  const RoundSettings round = {density, seed, LargestFinite(values.dtype), 1, threads};
  return EncodeAsBytes(shape, values.dtype, coding,
                       [&] { return InContext("update", feedback.Compress({values}, round)); });
}

Compressor MakeCompressor(std::string_view method, const py::kwargs& settings) {
  Compressor compressor = {Check(ParseMethod(method))};
  for (const Setting& setting : CompressorSettings()) {
    const py::str name(setting.name);
    if (settings.contains(name)) setting.set(compressor, settings[name].cast<double>());
  }
  Check(Validate(compressor));
  return compressor;
}

// `function`, with the module's spare buffers and in the floating-point mode of the server.
template <typename Result, typename... Arguments>
auto CodecCall(const BufferPool& pool, Result (*function)(Arguments...)) {
  return [pool, function](Arguments... arguments) {
    const BufferPool::Scope buffers(pool);
    const DefaultFloatMode mode;
    return function(arguments...);
  };
}

}  // namespace

void BindCodec(py::module_& module) {
  const BufferPool pool;
  py::native_enum<DType> dtypes(module, "DType", "enum.Enum");
  for (uint8_t number = 0; number <= static_cast<uint8_t>(DType::kBool); ++number)
    dtypes.value(std::string(DTypeName(static_cast<DType>(number))).c_str(),
                 static_cast<DType>(number));
  dtypes.finalize();
  py::native_enum<Coding>(module, "Coding", "enum.Enum")
      .value("golomb", Coding::kGolomb)
      .value("context", Coding::kContext)
      .finalize();
  py::class_<MutableTensorView>(module, "View")
      .def(py::init([](uintptr_t address, size_t size, DType dtype) {
        return MutableTensorView{std::bit_cast<void*>(address), size, dtype};
      }));
  py::class_<Compressor>(module, "Compressor")
      .def(py::init(&MakeCompressor))
      .def_readonly("density", &Compressor::density)
      .def_readonly("momentum", &Compressor::momentum);
  module.def("encode", CodecCall(pool, Encode));
  module.def("decode", CodecCall(pool, Decode));
  module.def("nominal_bits", CodecCall(pool, CountNominalBits));
  py::class_<ErrorFeedback>(module, "ErrorFeedback")
      .def(py::init<const Compressor&, size_t>())
      .def("encode", CodecCall(pool, EncodeWithFeedback))
      .def("residual", [](const ErrorFeedback& feedback) {
        return py::bytes(View(feedback.residual()).bytes());
      });
}

}  // namespace gradwire::python
