#include "worker/python/python_device.h"

#include <array>
#include <csignal>
#include <optional>
#include <utility>
#include <vector>

namespace gradwire::python {
namespace {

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

py::tuple AsTuple(const client::Order& order) {
  constexpr std::array kNames = {"arrange",    "create", "drop", "zero",       "copy",
                                 "accumulate", "add",    "put",  "set_anchor", "restore",
                                 "read",       "gather", "peak", "norm",       "select"};
  py::list terms;
  for (const auto& [vector, factor] : order.terms)
    terms.append(py::make_tuple(vector.name, factor));
  py::list entries;
  for (const auto& [indices, values] : order.entries) {
    entries.append(py::make_tuple(py::bytearray(reinterpret_cast<const char*>(indices.data()),
                                                indices.size() * sizeof(int64_t)),
                                  py::bytearray(values)));
  }
  return py::make_tuple(kNames.at(static_cast<size_t>(order.operation)), order.piece,
                        order.first_row, order.end_row, order.to.name, DTypeName(order.dtype),
                        terms, order.decay, order.count, entries);
}

class TorchDevice final : public client::Device {
 public:
  TorchDevice(py::object run, client::Geometry geometry)
      : run_(std::move(run)), geometry_(std::move(geometry)), main_thread_(MainThread()) {}

  const client::Geometry& geometry() const override { return geometry_; }

  std::vector<std::string> Run(std::span<const client::Order> orders) override {
    const py::gil_scoped_acquire acquire;
    SignalsDeferred signals(PyThread_get_thread_ident() == main_thread_);
    py::list calls;
    for (const client::Order& order : orders) calls.append(AsTuple(order));
    std::vector<std::string> answers;
    for (const auto& [view, owner] :
         run_(calls).cast<std::vector<std::pair<MutableTensorView, py::object>>>())
      answers.emplace_back(TensorView(view).bytes());
    signals.Resume();
    return answers;
  }

 private:
  const py::object run_;
  const client::Geometry geometry_;
  const uint64_t main_thread_;
};

}  // namespace

std::unique_ptr<client::Device> PythonDevice(py::object run, std::vector<int> kinds,
                                             const SpanTuples& spans, bool sharded, bool offload) {
  client::Geometry geometry = {std::move(kinds), {}, sharded, offload};
  for (const auto& of_process : spans) {
    std::vector<client::Span>& own = geometry.spans.emplace_back();
    for (const auto& [begin, size, answers] : of_process) own.push_back({begin, size, answers});
  }
  return std::make_unique<TorchDevice>(std::move(run), std::move(geometry));
}

}  // namespace gradwire::python
