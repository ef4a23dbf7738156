// The Device whose operations are PyTorch's, in gradwire/_piece.py.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "worker/client/device/device.h"
#include "worker/python/binding.h"

namespace gradwire::python {

// By process and then by tensor, as in client::Span.
using SpanTuples = std::vector<std::vector<std::tuple<size_t, size_t, bool>>>;

// `run` takes a list of orders as tuples, and gives for each process (View of its answers, their
// owner). The result must be made and destroyed with the GIL held.
std::unique_ptr<client::Device> PythonDevice(py::object run, std::vector<int> kinds,
                                             const SpanTuples& spans, bool sharded, bool offload);

}  // namespace gradwire::python
