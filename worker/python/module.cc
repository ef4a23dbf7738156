// gradwire._native: client/ and common/ for Python. Tensors cross as addresses, so the extension
// does not link LibTorch.
#include <string>

#include "worker/python/binding.h"

namespace gradwire::python {

void Check(const absl::Status& status) {
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  if (status.ok()) return;
  const char* name = absl::IsInvalidArgument(status)    ? "ArgumentError"
                     : absl::IsDataLoss(status)         ? "DataError"
                     : absl::IsDeadlineExceeded(status) ? "Timeout"
                     : absl::IsOutOfRange(status)       ? "OutOfRange"
                                                        : "Error";
  const py::object message = py::bytes(status.message()).attr("decode")("utf-8", "replace");
  py::set_error(py::module_::import("gradwire.errors").attr(name), message);
  throw py::error_already_set();
}

}  // namespace gradwire::python

PYBIND11_MODULE(_native, module) {
  module.attr("VERSION") = GRADWIRE_VERSION;
  gradwire::python::BindCodec(module);
  gradwire::python::BindClient(module);
  gradwire::python::BindExchanges(module);
  gradwire::python::BindReplay(module);
  gradwire::python::BindPublication(module);
  gradwire::python::BindRouting(module);
  gradwire::python::BindTopology(module);
}
