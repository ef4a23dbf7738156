#include "worker/python/python_device.h"

#include <array>
#include <csignal>
#include <optional>
#include <utility>
#include <vector>

namespace gradwire::python {
namespace {

using client::Entries;
using client::Vector;
namespace operation = client::operation;

// A handler that raised in the middle of the operations would leave a round half done. So meanwhile
// these signals are only noted, and afterwards they act as if they had come during C++ code.
// Python runs handlers on its main thread alone.
class SignalsDeferred {
 public:
  explicit SignalsDeferred(bool on_main_thread) : active_(on_main_thread) {
    struct sigaction note = {};
    note.sa_handler = [](int number) { arrived_[number] = 1; };
    note.sa_flags = SA_RESTART;
    for (size_t i = 0; active_ && i < kSignals.size(); ++i)
      sigaction(kSignals[i], &note, &before_[i]);
    if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) raised_.emplace();
  }
  SignalsDeferred(const SignalsDeferred&) = delete;
  SignalsDeferred& operator=(const SignalsDeferred&) = delete;

  ~SignalsDeferred() {
    for (size_t i = 0; active_ && i < kSignals.size(); ++i) {
      sigaction(kSignals[i], &before_[i], nullptr);
      if (std::exchange(arrived_[kSignals[i]], 0) != 0) std::ignore = std::raise(kSignals[i]);
    }
  }

  // Sets the exception of a signal that had come before.
  void Resume() {
    if (raised_) raised_->restore();
  }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM};
  static inline std::array<volatile std::sig_atomic_t, NSIG> arrived_ = {};

  const bool active_;
  std::array<struct sigaction, kSignals.size()> before_ = {};
  std::optional<py::error_already_set> raised_;
};

py::object Argument(Vector vector) {
  constexpr std::array kNames = {"model", "published", "residual", "momentum",
                                 "spare", "anchor",    "change"};
  return py::str(kNames.at(static_cast<size_t>(vector)));
}

py::object Argument(const std::vector<uint32_t>& indices) {
  return py::bytearray(reinterpret_cast<const char*>(indices.data()),
                       indices.size() * sizeof(uint32_t));
}

py::object Argument(const Entries& entries) {
  const TensorView values = entries.values.view();
  return py::make_tuple(entries.indices ? Argument(*entries.indices) : py::none(),
                        py::bytearray(values.bytes().data(), values.bytes().size()),
                        DTypeName(values.dtype));
}

struct AsTuple {
  template <typename... Arguments>
  py::tuple Call(const char* name, const Arguments&... arguments) const {
    return py::make_tuple(tensor, name, arguments...);
  }

  py::tuple operator()(const operation::Copy& o) const {
    return Call("copy", Argument(o.to), Argument(o.from));
  }
  py::tuple operator()(const operation::Accumulate& o) const {
    return Call("accumulate", Argument(o.to), o.decay, Argument(o.from), o.scale);
  }
  py::tuple operator()(const operation::Clear& o) const {
    return Call("clear", Argument(o.vector));
  }
  py::tuple operator()(const operation::Put& o) const {
    return Call("put", Argument(o.to), Argument(o.entries));
  }
  py::tuple operator()(const operation::Add& o) const {
    return Call("add", Argument(o.to), Argument(o.entries));
  }
  py::tuple operator()(const operation::MoveAnchor& o) const {
    return Call("move_anchor", o.shares.residual, o.push ? Argument(*o.push) : py::none());
  }
  py::tuple operator()(const operation::HoldAs& o) const {
    return Call("hold_as", DTypeName(o.dtype));
  }
  py::tuple operator()(const operation::Restore& o) const { return Call("restore", o.with_unsent); }
  py::tuple operator()(const operation::Read& o) const {
    return Call("read", Argument(o.vector), o.begin, o.count);
  }
  py::tuple operator()(const operation::ReadAt& o) const {
    return Call("read_at", Argument(o.vector), Argument(o.indices));
  }
  py::tuple operator()(const operation::Peak& o) const { return Call("peak", Argument(o.vector)); }
  py::tuple operator()(const operation::SquaredNorm& o) const {
    return Call("squared_norm", Argument(o.vector));
  }
  py::tuple operator()(const operation::Select& o) const { return Call("select", o.count); }

  size_t tensor;
};

Entries ToEntries(const py::handle& answer) {
  const auto [indices, values, owner] =
      answer.cast<std::tuple<std::optional<MutableTensorView>, MutableTensorView, py::object>>();
  Entries entries = {std::nullopt, Tensor(values.size, values.dtype)};
  Convert(values, entries.values.mutable_view());
  if (indices) {
    const std::span wide(static_cast<const int64_t*>(indices->data), indices->size);
    entries.indices.emplace(wide.begin(), wide.end());
  }
  return entries;
}

class TorchDevice final : public client::Device {
 public:
  TorchDevice(py::object run, bool sharded)
      : run_(std::move(run)), sharded_(sharded), main_thread_(MainThread()) {}

  bool sharded() const override { return sharded_; }

  std::vector<Entries> Run(std::span<const Order> orders) override {
    const py::gil_scoped_acquire acquire;
    SignalsDeferred signals(PyThread_get_thread_ident() == main_thread_);
    py::list calls;
    for (const Order& order : orders)
      calls.append(std::visit(AsTuple{order.tensor}, order.operation));
    std::vector<Entries> answers;
    for (const py::handle answer : py::list(run_(calls))) answers.push_back(ToEntries(answer));
    signals.Resume();
    return answers;
  }

 private:
  const py::object run_;
  const bool sharded_;
  const uint64_t main_thread_;
};

}  // namespace

std::unique_ptr<client::Device> PythonDevice(py::object run, bool sharded) {
  return std::make_unique<TorchDevice>(std::move(run), sharded);
}

}  // namespace gradwire::python
