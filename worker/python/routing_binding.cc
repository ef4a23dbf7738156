#include <vector>

#include "common/sinkhorn/gradients.h"
#include "common/sinkhorn/route.h"
#include "gradwire/timesteps.h"
#include "pybind11/native_enum.h"
#include "worker/client/session/group_access.h"
#include "worker/python/binding.h"

namespace gradwire::python {
namespace {

using client::GroupAccess;
using sinkhorn::Logits;

std::span<int64_t> Integers(MutableTensorView view) {
  return {static_cast<int64_t*>(view.data), view.size};
}

void BindSinkhorn(py::module_& module) {
  py::class_<Logits>(module, "Logits")
      .def(py::init([](MutableTensorView values, const std::vector<int64_t>& shape) {
        return Check(Logits::Create(values, shape));
      }));
  py::class_<BalanceOptions>(module, "BalanceOptions")
      .def(py::init<double, int, std::vector<double>>());
  py::class_<Convergence>(module, "Convergence")
      .def_readonly("error", &Convergence::error)
      .def_readonly("sweeps", &Convergence::sweeps)
      .def_readonly("converged", &Convergence::converged);
  py::class_<Balanced>(module, "Balanced")
      .def_readonly("problems", &Balanced::problems)
      .def_readonly("scalings", &Balanced::scalings)
      .def_readonly("load_imbalance", &Balanced::load_imbalance);
  module.def("refuse_routing", [](Group* group, std::string_view cause) {
    Check(Unlocked(
        [&] { return GroupAccess::routing(group).Refuse(absl::InvalidArgumentError(cause)); }));
  });
  module.def("check_route", [](int k, double capacity_factor, size_t experts) {
    Check(sinkhorn::CheckRouteOptions({k, capacity_factor}, experts));
  });
  module.def("balance", [](const Logits& logits, const BalanceOptions& options, Group* group,
                           std::optional<MutableTensorView> plan) {
    return Check(
        Unlocked([&] { return Balance(logits, options, GroupAccess::routing(group), plan); }));
  });
  module.def("balance_loss", [](const Logits& logits, const Balanced& balanced,
                                MutableTensorView gradient) {
    return Check(Unlocked([&] { return BalanceLoss(logits, balanced.scalings, gradient); }));
  });
  module.def("log_plan_backward", [](const Logits& logits, const Balanced& balanced,
                                     MutableTensorView incoming, Group* group,
                                     MutableTensorView out) {
    Check(Unlocked([&] {
      return LogPlanBackward(logits, balanced.scalings, incoming, GroupAccess::routing(group), out);
    }));
  });
  module.def("route", [](const Logits& logits, int k, double capacity_factor, bool inference,
                         bool inference_mode, const BalanceOptions& options, Group* group,
                         MutableTensorView experts) {
    RouteOptions route = {k, capacity_factor, options, inference};
    if (inference_mode) route.least_tokens_an_expert = kLeastTokensAnExpertInInferenceMode;
    Balanced balanced = Check(Unlocked(
        [&] { return Route(logits, route, GroupAccess::routing(group), Integers(experts)); }));
    GroupAccess::ReportLoadImbalance(group, balanced.load_imbalance);
    return balanced;
  });
  module.def("gates",
             [](const Logits& logits, MutableTensorView experts, size_t k, MutableTensorView out) {
               Unlocked([&] { Gates(logits, Integers(experts), k, out); });
             });
  module.def("gates_backward", [](const Logits& logits, MutableTensorView experts, size_t k,
                                  MutableTensorView incoming, MutableTensorView out) {
    Unlocked([&] { GatesBackward(logits, Integers(experts), k, incoming, out); });
  });
}

}  // namespace

void BindRouting(py::module_& module) {
  BindSinkhorn(module);
  py::native_enum<Stratification>(module, "Stratification", "enum.Enum")
      .value("off", Stratification::kOff)
      .value("whole_bands", Stratification::kWholeBands)
      .value("any_ranks", Stratification::kAnyRanks)
      .finalize();
  py::class_<TimestepSampler>(module, "TimestepSampler")
      .def(py::init([](int64_t count, int64_t start, Stratification stratification,
                       int sequence_parallel, std::optional<int> rank,
                       std::optional<int> world_size, uint64_t seed) {
        return Check(TimestepSampler::Create(
            {count, start, stratification, sequence_parallel, rank, world_size, seed}));
      }))
      .def("placed", [](const TimestepSampler& sampler) { return Check(sampler.Placed()); })
      .def("within_site", &TimestepSampler::WithinSite)
      .def("draw", [](const TimestepSampler& sampler, uint64_t step,
                      MutableTensorView out) { sampler.Draw(step, Integers(out)); })
      .def("draw_from", [](const TimestepSampler& sampler, uint64_t seed, MutableTensorView out) {
        sampler.DrawFrom(seed, Integers(out));
      });
}

}  // namespace gradwire::python
