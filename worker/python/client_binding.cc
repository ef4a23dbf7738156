#include <bit>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/compression/method.h"
#include "common/tensor/bit_kernels.h"
#include "gradwire/training.h"
#include "pybind11/native_enum.h"
#include "worker/client/exchange/exchange_access.h"
#include "worker/client/exchange/participant.h"
#include "worker/client/exchange/training_facts.h"
#include "worker/python/binding.h"
#include "worker/python/python_device.h"

namespace gradwire::python {
namespace {

using client::ExchangeAccess;

// A view, whether it has a gradient, and its learning rate.
using SlotTuples = std::vector<std::tuple<MutableTensorView, bool, double>>;

std::vector<Slot> ToSlots(const SlotTuples& tuples) {
  std::vector<Slot> slots;
  for (const auto& [view, present, rate] : tuples) slots.push_back({view, present, rate});
  return slots;
}

// Gives lines to that method of the logger "gradwire".
std::function<void(std::string_view)> LogAt(const char* level) {
  return [level](std::string_view text) {
    const py::gil_scoped_acquire acquire;
    if (PyErr_Occurred() != nullptr) return;
    try {
      const py::object line = py::bytes(text).attr("decode")("utf-8", "replace");
      py::module_::import("logging").attr("getLogger")("gradwire").attr(level)("%s", line);
    } catch (py::error_already_set& error) {
      error.restore();  // Ctrl-C, most likely, which then ends the wait.
    }
  };
}

}  // namespace

void ServePython(GroupOptions& options) {
  // Python runs signal handlers on its main thread alone, so no other needs to take the GIL.
  options.interrupted = [main_thread = MainThread()] {
    if (PyThread_get_thread_ident() != main_thread) return false;
    const py::gil_scoped_acquire acquire;
    return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  };
  options.on_wait = LogAt("warning");
  options.on_choice = LogAt("info");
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
  out["clipped_pushes"] = stats.clipped_pushes;
  out["rollbacks"] = stats.rollbacks;
  out["reconnects"] = stats.reconnects;
  out["neighbor_averages"] = stats.neighbor_averages;
  out["compute_seconds"] = stats.compute_seconds;
  out["codec_seconds"] = stats.codec_seconds;
  out["wait_seconds"] = stats.wait_seconds;
  return out;
}

namespace {

std::unique_ptr<Group> Connect(GroupOptions options) {
  ServePython(options);
  return Check(Unlocked([&] { return Group::Connect(options); }));
}

// A struct that Python makes from keywords, each of which must name a field that the caller binds.
template <typename T>
py::class_<T> BindKeywords(py::module_& module, const char* name) {
  return py::class_<T>(module, name).def(py::init([](const py::kwargs& fields) {
    T made;
    const py::object view = py::cast(&made, py::return_value_policy::reference);
    for (const auto& [field, value] : fields) view.attr(field) = value;
    return made;
  }));
}

void BindOptions(py::module_& module) {
  BindKeywords<Security>(module, "Security")
      .def_readwrite("token", &Security::token)
      .def_readwrite("tls", &Security::tls)
      .def_readwrite("tls_ca", &Security::tls_ca)
      .def_readwrite("tls_cert", &Security::tls_cert)
      .def_readwrite("tls_key", &Security::tls_key);
  BindKeywords<GroupOptions>(module, "GroupOptions")
      .def_readwrite("server", &GroupOptions::server)
      .def_readwrite("job", &GroupOptions::job)
      .def_readwrite("rank", &GroupOptions::rank)
      .def_readwrite("world_size", &GroupOptions::world_size)
      .def_readwrite("min_workers", &GroupOptions::min_workers)
      .def_readwrite("straggler_seconds", &GroupOptions::straggler_seconds)
      .def_readwrite("participation", &GroupOptions::participation)
      .def_readwrite("timeout_seconds", &GroupOptions::timeout_seconds)
      .def_readwrite("security", &GroupOptions::security)
      .def_readwrite("peer_address", &GroupOptions::peer_address)
      .def_readwrite("peer_listen", &GroupOptions::peer_listen)
      .def_readwrite("site_name", &GroupOptions::site_name);
  py::class_<Auto>(module, "Auto").def(py::init([](std::optional<double> ratio, int max_lag_steps) {
    const Auto recipe = {ratio, max_lag_steps};
    Check(Validate(recipe));
    return recipe;
  }));
  py::native_enum<Frozen>(module, "Frozen", "enum.Enum")
      .value("shared", Frozen::kShared)
      .value("local", Frozen::kLocal)
      .finalize();
  BindKeywords<TrainingOptions>(module, "TrainingOptions")
      .def_readwrite("compressor", &TrainingOptions::compressor)
      .def_readwrite("downlink", &TrainingOptions::downlink)
      .def_readwrite("aggregation", &TrainingOptions::aggregation)
      .def_readwrite("local_steps", &TrainingOptions::local_steps)
      .def_readwrite("outer_rate", &TrainingOptions::outer_rate)
      .def_readwrite("outer_momentum", &TrainingOptions::outer_momentum)
      .def_readwrite("name", &TrainingOptions::name)
      .def_readwrite("overlap", &TrainingOptions::overlap)
      .def_readwrite("fused", &TrainingOptions::fused)
      .def_readwrite("recipe", &TrainingOptions::recipe)
      .def_readwrite("guard", &TrainingOptions::guard)
      .def_readwrite("coding", &TrainingOptions::coding);
}

void BindFacts(py::module_& module) {
  using client::GroupFacts;
  using client::TensorFacts;
  py::native_enum<GroupFacts::Kind>(module, "OptimizerKind", "enum.Enum")
      .value("sgd", GroupFacts::Kind::kSgd)
      .value("derived_from_sgd", GroupFacts::Kind::kDerivedFromSgd)
      .value("other", GroupFacts::Kind::kOther)
      .finalize();
  BindKeywords<GroupFacts>(module, "GroupFacts")
      .def_readwrite("kind", &GroupFacts::kind)
      .def_readwrite("momentum", &GroupFacts::momentum)
      .def_readwrite("dampening", &GroupFacts::dampening)
      .def_readwrite("nesterov", &GroupFacts::nesterov)
      .def_readwrite("weight_decay", &GroupFacts::weight_decay)
      .def_readwrite("maximize", &GroupFacts::maximize);
  py::native_enum<client::Sharing>(module, "Sharing", "enum.Enum")
      .value("compressed", client::Sharing::kCompressed)
      .value("lossless", client::Sharing::kLossless)
      .value("frozen", client::Sharing::kFrozen)
      .value("local", client::Sharing::kLocal)
      .finalize();
  BindKeywords<TensorFacts>(module, "TensorFacts")
      .def_readwrite("name", &TensorFacts::name)
      .def_readwrite("shape", &TensorFacts::shape)
      .def_readwrite("type", &TensorFacts::type)
      .def_readwrite("dense", &TensorFacts::dense)
      .def_readwrite("buffer", &TensorFacts::buffer)
      .def_readwrite("persistent", &TensorFacts::persistent)
      .def_readwrite("finite", &TensorFacts::finite)
      .def_readwrite("held", &TensorFacts::held)
      .def_readwrite("held_by_another", &TensorFacts::held_by_another)
      .def_readwrite("choice", &TensorFacts::choice);
  py::class_<TensorSpec>(module, "TensorSpec")
      .def_property_readonly("compressed",
                             [](const TensorSpec& spec) { return spec.role == Role::kParameter; });
  module.def("sharing_of", client::SharingOf);
  module.def("spec_of", [](const TensorFacts& tensor, client::Sharing sharing) {
    return Check(client::SpecOf(tensor, sharing));
  });
  module.def("exchanged_type", client::ExchangedType);
  module.def("has_momentum", [](const std::vector<GroupFacts>& groups) {
    return client::MomentumOf(groups).present;
  });
  module.def("checksum", [](const std::vector<MutableTensorView>& tensors) {
    uint32_t crc = 0;
    for (const TensorView tensor : tensors) crc = kernels::ExtendCrc32c(crc, tensor.bytes());
    return crc;
  });
  module.def("checksum_of_bytes", [](uintptr_t address, size_t length, uint32_t before) {
    return kernels::ExtendCrc32c(before, {std::bit_cast<const char*>(address), length});
  });
}

void BindGroup(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def(py::init(&Connect))
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("world_size", &Group::world_size)
      .def_property_readonly("awaits_all", &Group::awaits_all)
      .def("check", [](const Group& group) { Check(group.status()); })
      .def("stats", [](const Group& group) { return StatsDict(group.stats()); })
      .def("all_reduce",
           [](Group& group, MutableTensorView values, const std::vector<int64_t>& shape) {
             Check(Unlocked([&] { return group.AllReduce(values, shape); }));
           })
      .def("set_busy", [](Group& group, double seconds) { Check(group.SetBusy(seconds)); })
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
      .def(py::init([](Group& group, const Layout& layout, const TrainingOptions& options) {
        const Recipe recipe = Check(ChooseRecipe(options, {}));
        return Check(
            Exchange::Create(group, options.name, {ExchangeKind::kReduce, layout, recipe}));
      }))
      .def_property_readonly("round", &Exchange::round)
      .def_property_readonly("unfinished", &Exchange::unfinished)
      .def("residual",
           [](const Exchange& exchange, size_t tensor) {
             return py::bytes(View(exchange.residual(tensor)).bytes());
           })
      // These three say whether the round went ahead. The first asks to skip it for a bad update.
      .def("step",
           [](Exchange& exchange, const SlotTuples& tuples, uint64_t examples, int threads,
              std::optional<uint32_t> model_checksum, std::optional<Coding> coding) {
             std::vector<Slot> slots = ToSlots(tuples);
             const StepOptions options = {examples, !exchange.spec().stateless(), threads,
                                          model_checksum, coding.value_or(Coding::kGolomb)};
             return !Check(Unlocked([&] {
                       auto outcome = exchange.Step(slots, options);
                       return IsBadUpdate(outcome.status())
                                  ? exchange.Skip(slots, std::string(outcome.status().message()))
                                  : outcome;
                     })).skip_reason;
           })
      .def("finish",
           [](Exchange& exchange, const SlotTuples& tuples) {
             std::vector<Slot> slots = ToSlots(tuples);
             return !Check(Unlocked(
                               [&] { return ExchangeAccess::participant(exchange).Sync(slots); }))
                         .outcome.value()
                         .skip_reason;
           })
      .def("skip",
           [](Exchange& exchange, const SlotTuples& tuples, const std::string& reason) {
             std::vector<Slot> slots = ToSlots(tuples);
             return !Check(Unlocked([&] { return exchange.Skip(slots, reason); })).skip_reason;
           })
      .def("others_skip",
           [](Exchange& exchange) {
             return Check(
                 Unlocked([&] { return ExchangeAccess::participant(exchange).OthersSkip(); }));
           })
      .def("await_turn", [](Exchange& exchange, const SlotTuples& tuples, uint64_t until_round) {
        std::vector<Slot> slots = ToSlots(tuples);
        Check(Unlocked([&] { return exchange.AwaitTurn(slots, until_round); }));
      });
}

// Checks that the anchor can be used with these values.
client::ModelAnchor& AnchorFor(Replica& replica, size_t tensor, MutableTensorView values) {
  client::Participant& participant = ExchangeAccess::participant(replica.exchange());
  const TensorSpec& spec = participant.spec().layout.at(tensor);
  if (!participant.weights()) Check(Refused("the exchange has no weights yet; call sync first"));
  if (values.size != spec.size()) Check(CheckFits(spec, values));
  return participant.anchor();
}

void BindReplica(py::module_& module) {
  BindStateful<Replica>(module, "Replica")
      .def(py::init([](Group& group, const Layout& layout, const TrainingOptions& options,
                       const std::vector<client::GroupFacts>& groups,
                       const std::vector<std::pair<std::string, uint32_t>>& checksums) {
        std::vector<FrozenTensor> frozen;
        frozen.reserve(checksums.size());
        for (const auto& [name, checksum] : checksums) frozen.push_back({name, checksum});
        return Check(
            Replica::Create(group, layout, options, client::MomentumOf(groups), std::move(frozen)));
      }))
      .def_property_readonly("steps_since_round", &Replica::steps_since_round)
      .def_property_readonly(
          "automatic",
          [](Replica& replica) { return replica.exchange().spec().recipe.automatic(); })
      .def_property_readonly(
          "has_momentum",
          [](Replica& replica) { return replica.exchange().spec().recipe.uplink.momentum != 0; })
      // Whether a round takes what it does not send out of the model.
      .def_property_readonly("hides_residual",
                             [](Replica& replica) {
                               const Recipe& recipe = replica.exchange().spec().recipe;
                               return MethodOf(recipe.uplink).sparse() &&
                                      recipe.rule != Rule::kAutoAdaptive;
                             })
      .def("matches_anchor",
           [](Replica& replica, size_t tensor, MutableTensorView values, size_t parts) {
             return AnchorFor(replica, tensor, values)
                 .Matches(tensor, values, std::max<size_t>(parts, 1), replica.exchange().round());
           })
      .def("copy_anchor",
           [](Replica& replica, size_t tensor, MutableTensorView out) {
             AnchorFor(replica, tensor, out).CopyTensor(tensor, out);
           })
      .def("add_to_residual",
           [](Replica& replica, size_t tensor, MutableTensorView change) {
             AnchorFor(replica, tensor, change).AddToResidual(tensor, change);
           })
      .def("use_device",
           [](Replica& replica, const py::object& run, bool sharded) {
             std::unique_ptr<client::Device> device = PythonDevice(run, sharded);
             Check(Unlocked([&] {
               return ExchangeAccess::participant(replica.exchange()).UseDevice(std::move(device));
             }));
           })
      .def("before_first_step",
           [](Replica& replica, const SlotTuples& tuples) {
             std::vector<Slot> slots = ToSlots(tuples);
             Check(Unlocked([&] { return replica.BeforeFirstStep(slots); }));
           })
      .def_property_readonly("replaces_momentum", &Replica::replaces_momentum)
      .def_property_readonly("fused", &Replica::fused)
      .def_property_readonly("exchange", &Replica::exchange)
      .def_property_readonly("needs_model", &Replica::needs_model)
      .def("plan",
           [](const Replica& replica) -> std::optional<py::tuple> {
             const std::optional<RoundPlan> plan = replica.plan();
             if (!plan) return std::nullopt;
             return py::make_tuple(plan->steps, plan->density, plan->value_bits,
                                   plan->residual_share, plan->residual_decay,
                                   py::cast(plan->coding).attr("name"));
           })
      .def("finish",
           [](Replica& replica, const SlotTuples& tuples, int threads) {
             std::vector<Slot> slots = ToSlots(tuples);
             Check(Unlocked([&] { return replica.Finish(slots, threads); }));
           })
      .def(
          "after_local_step",
          [](Replica& replica, const std::vector<std::optional<double>>& rates, uint64_t examples) {
            std::vector<Slot> slots;
            slots.reserve(rates.size());
            for (const auto& rate : rates)
              slots.push_back({{}, rate.has_value(), rate.value_or(0)});
            Check(replica.AfterLocalStep(slots, examples));
          })
      .def("steps_plainly",
           [](const Replica& replica, const std::vector<client::GroupFacts>& groups) {
             return client::StepsPlainly(groups, replica.replaces_momentum());
           })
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
  py::native_enum<Measure>(module, "Measure", "enum.Enum")
      .value("loss", Measure::kLoss)
      .value("accuracy", Measure::kAccuracy)
      .value("reward", Measure::kReward)
      .finalize();
  BindOptions(module);
  BindFacts(module);
  BindGroup(module);
  BindExchange(module);
  BindReplica(module);
}

}  // namespace gradwire::python
