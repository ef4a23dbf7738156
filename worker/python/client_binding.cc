#include <bit>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "gradwire/training.h"
#include "pybind11/native_enum.h"
#include "worker/python/binding.h"

namespace gradwire::python {
namespace {

// A view, whether it has a gradient, and its learning rate.
using SlotTuples = std::vector<std::tuple<MutableTensorView, bool, double>>;
// A name, a shape, a type, and whether it is a buffer.
using LayoutTuples = std::vector<std::tuple<std::string, std::vector<int64_t>, DType, bool>>;

std::vector<Slot> ToSlots(const SlotTuples& tuples) {
  std::vector<Slot> slots;
  for (const auto& [view, present, rate] : tuples) slots.push_back({view, present, rate});
  return slots;
}

Layout ToLayout(const LayoutTuples& tuples) {
  Layout layout;
  for (const auto& [name, shape, dtype, buffer] : tuples) {
    layout.push_back({name, shape, dtype, buffer ? Role::kBuffer : Role::kParameter});
  }
  return layout;
}

std::unique_ptr<Group> Connect(GroupOptions options) {
  // Python runs signal handlers on its main thread alone, so no other needs to take the GIL.
  const auto main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<uint64_t>();
  options.interrupted = [main_thread] {
    if (PyThread_get_thread_ident() != main_thread) return false;
    const py::gil_scoped_acquire acquire;
    return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  };
  return Check(Unlocked([&] { return Group::Connect(options); }));
}

py::dict StatsDict(const Stats& stats) {
  py::dict out;
  for (const auto& [side, traffic] : {std::pair("up", stats.up), std::pair("down", stats.down)}) {
    const auto key = [side](const char* name) { return py::str("{}_{}").format(name, side); };
    out[key("round_bits")] = 8 * traffic.round_bytes;
    out[key("snapshot_bits")] = 8 * traffic.snapshot_bytes;
    out[key("control_bits")] = 8 * traffic.control_bytes;
    out[key("replay_bits")] = 8 * traffic.replay_bytes;
    out[key("routing_bits")] = 8 * traffic.routing_bytes;
    out[key("neighbor_bits")] = 8 * traffic.neighbor_bytes;
    out[key("relay_bits")] = 8 * traffic.relay_bytes;
    out[key("payload_bits")] = traffic.bits.payload_bits;
    out[key("dense_bits")] = traffic.bits.dense_bits;
    out[key("nominal_bits")] = traffic.bits.nominal_bits;
    out[key("entropy_bits")] = traffic.bits.entropy_bits;
  }
  out["catch_up_bits"] = 8 * stats.catch_up_bytes;
  out["rounds"] = stats.rounds;
  out["missed_rounds"] = stats.missed_rounds;
  out["skipped_rounds"] = stats.skipped_rounds;
  out["reconnects"] = stats.reconnects;
  out["neighbor_averages"] = stats.neighbor_averages;
  out["compute_seconds"] = stats.compute_seconds;
  out["codec_seconds"] = stats.codec_seconds;
  out["wait_seconds"] = stats.wait_seconds;
  return out;
}

void BindGroup(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def(py::init([](std::string server, std::string job, std::optional<int> rank,
                       std::optional<int> world_size, int min_workers, double straggler_seconds,
                       double participation, double timeout, std::string token, bool tls,
                       std::string tls_ca, std::string tls_cert, std::string tls_key,
                       std::string peer_address, std::string peer_listen) {
        return Connect(
            {std::move(server),
             std::move(job),
             rank,
             world_size,
             min_workers,
             straggler_seconds,
             participation,
             timeout,
             {std::move(token), tls, std::move(tls_ca), std::move(tls_cert), std::move(tls_key)},
             nullptr,
             std::move(peer_address),
             std::move(peer_listen)});
      }))
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("world_size", &Group::world_size)
      .def_property_readonly("awaits_all", &Group::awaits_all)
      .def("check", [](const Group& group) { Check(group.status()); })
      .def("stats", [](const Group& group) { return StatsDict(group.stats()); })
      .def("all_reduce",
           [](Group& group, MutableTensorView values, const std::vector<int64_t>& shape) {
             Check(Unlocked([&] { return group.AllReduce(values, shape); }));
           })
      .def("report", &Group::Report)
      .def("close", [](Group& group) {
        Unlocked([&] { group.Close(); });
        Check(absl::OkStatus());
      });
}

// The methods that an Exchange and a Replica have alike.
template <typename T>
py::class_<T> BindStateful(py::module_& module, const char* name) {
  return py::class_<T>(module, name)
      .def("sync",
           [](T& self, const SlotTuples& tuples) {
             std::vector<Slot> slots = ToSlots(tuples);
             Check(Unlocked([&] { return self.Sync(slots); }));
           })
      .def("save_state",
           [](const T& self) { return py::bytearray(Unlocked([&] { return self.SaveState(); })); })
      .def("load_state", [](T& self, uintptr_t address, size_t length) {
        const std::string_view state(std::bit_cast<const char*>(address), length);
        Check(Unlocked([&] { return self.LoadState(state, OtherJob::kCarryOver); }));
      });
}

void BindExchange(py::module_& module) {
  BindStateful<Exchange>(module, "Exchange")
      .def(py::init([](Group& group, const LayoutTuples& layout, const TrainingOptions& options) {
        const Recipe recipe = Check(ChooseRecipe(options, {}));
        return Check(Exchange::Create(group, options.name,
                                      {ExchangeKind::kReduce, ToLayout(layout), recipe}));
      }))
      .def_property_readonly("round", &Exchange::round)
      .def_property_readonly("unfinished", &Exchange::unfinished)
      .def("residual",
           [](const Exchange& exchange, size_t tensor) {
             return py::bytes(View(exchange.residual(tensor)).bytes());
           })
      .def("weights_sha256", &Exchange::WeightsSha256, py::call_guard<py::gil_scoped_release>())
      // Whether the round went ahead.
      .def("step",
           [](Exchange& exchange, const SlotTuples& tuples, uint64_t examples, int threads) {
             std::vector<Slot> slots = ToSlots(tuples);
             const StepOptions options = {examples, !exchange.spec().stateless(), threads};
             return !Check(Unlocked([&] { return exchange.Step(slots, options); })).skip_reason;
           })
      .def("skip",
           [](Exchange& exchange, const SlotTuples& tuples, const std::string& reason) {
             std::vector<Slot> slots = ToSlots(tuples);
             return !Check(Unlocked([&] { return exchange.Skip(slots, reason); })).skip_reason;
           })
      .def("await_turn", [](Exchange& exchange, const SlotTuples& tuples, uint64_t until_round) {
        std::vector<Slot> slots = ToSlots(tuples);
        Check(Unlocked([&] { return exchange.AwaitTurn(slots, until_round); }));
      });
}

void BindReplica(py::module_& module) {
  BindStateful<Replica>(module, "Replica")
      .def(py::init([](Group& group, const LayoutTuples& layout, const TrainingOptions& options,
                       bool has_momentum, std::optional<double> plain_momentum) {
        return Check(
            Replica::Create(group, ToLayout(layout), options, {has_momentum, plain_momentum}));
      }))
      .def_property_readonly("replaces_momentum", &Replica::replaces_momentum)
      .def_property_readonly("fused", &Replica::fused)
      .def_property_readonly("exchange", &Replica::exchange)
      // Whether it took the step.
      .def("step_fused",
           [](Replica& replica, const SlotTuples& tuples,
              const std::vector<std::optional<MutableTensorView>>& gradients, uint64_t examples,
              int threads) {
             std::vector<Slot> slots = ToSlots(tuples);
             for (size_t i = 0; i < slots.size(); ++i) slots[i].gradient = gradients.at(i);
             if (!replica.CanFuse(slots)) return false;
             Check(Unlocked([&] { return replica.AfterStep(slots, examples, threads); }));
             return true;
           })
      .def("after_step",
           [](Replica& replica, const SlotTuples& tuples, uint64_t examples, int threads) {
             std::vector<Slot> slots = ToSlots(tuples);
             Check(Unlocked([&] { return replica.AfterStep(slots, examples, threads); }));
           });
}

}  // namespace

void BindClient(py::module_& module) {
  py::native_enum<Aggregation>(module, "Aggregation", "enum.Enum")
      .value("mean", Aggregation::kMean)
      .value("weighted_mean", Aggregation::kWeightedMean)
      .value("vote", Aggregation::kVote)
      .finalize();
  py::class_<TrainingOptions>(module, "TrainingOptions")
      .def(py::init<Compressor, std::optional<Compressor>, std::optional<Aggregation>, int, double,
                    double, std::string, bool, bool>());
  py::native_enum<Measure>(module, "Measure", "enum.Enum")
      .value("loss", Measure::kLoss)
      .value("accuracy", Measure::kAccuracy)
      .value("reward", Measure::kReward)
      .finalize();
  BindGroup(module);
  BindExchange(module);
  BindReplica(module);
}

}  // namespace gradwire::python
