// The Device whose operations are PyTorch's, in gradwire/_shard.py.
#pragma once

#include <memory>

#include "worker/client/exchange/device.h"
#include "worker/python/binding.h"

namespace gradwire::python {

// `run` takes a list of tuples (tensor, name of the operation, arguments...). For each operation
// with an answer it gives (View of int64 indices or None, View of values, owner of both). The
// result must be made and destroyed with the GIL held.
std::unique_ptr<client::Device> PythonDevice(py::object run, bool sharded);

}  // namespace gradwire::python
