// What the parts of the Python extension share.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "gradwire/group_options.h"
#include "gradwire/stats.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

namespace gradwire::python {

namespace py = pybind11;

// Throws the gradwire.errors exception for an error, or the one that interrupted the call.
void Check(const absl::Status& status);

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Runs `work`, which must not touch Python objects, while other Python threads run.
template <typename Work>
auto Unlocked(Work work) {
  const py::gil_scoped_release release;
  return work();
}

// As PyThread_get_thread_ident gives it.
inline uint64_t MainThread() {
  return py::module_::import("threading").attr("main_thread")().attr("ident").cast<uint64_t>();
}

// The bytes of a contiguous buffer, valid while `info` lives.
inline std::string_view BytesOf(const py::buffer_info& info) {
  if (PyBuffer_IsContiguous(info.view(), 'C') == 0)
    throw py::value_error("data must be contiguous");
  return {static_cast<const char*>(info.ptr), static_cast<size_t>(info.size * info.itemsize)};
}

// Lets Ctrl-C end a wait, and sends the lines for people to the logger "gradwire".
void ServePython(GroupOptions& options);
py::dict StatsDict(const Stats& stats);

void BindCodec(py::module_& module);
void BindClient(py::module_& module);
void BindExchanges(py::module_& module);
void BindPublication(py::module_& module);
void BindReplay(py::module_& module);
void BindRouting(py::module_& module);
void BindTopology(py::module_& module);

}  // namespace gradwire::python
