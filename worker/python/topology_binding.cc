#include <string>
#include <tuple>
#include <vector>

#include "gradwire/neighbor_mixer.h"
#include "pybind11/native_enum.h"
#include "worker/python/binding.h"

namespace gradwire::python {
namespace {

using topology::DiffusionMethod;
using topology::Graph;
using topology::Mixing;

// Its own weight, its sources with their weights, and its destinations.
using MixingTuple = std::tuple<double, std::vector<std::pair<int, double>>, std::vector<int>>;

MixingTuple ToTuple(const Mixing& mixing) {
  std::vector<std::pair<int, double>> sources;
  for (const auto& [rank, weight] : mixing.sources) sources.emplace_back(rank, weight);
  return {mixing.self_weight, sources, mixing.destinations};
}

Mixing ToMixing(const MixingTuple& tuple) {
  Mixing mixing = {std::get<0>(tuple), {}, std::get<2>(tuple)};
  for (const auto& [rank, weight] : std::get<1>(tuple)) mixing.sources.push_back({rank, weight});
  return mixing;
}

// Binds a function that returns a graph or an error.
template <typename... Arguments>
auto Builder(absl::StatusOr<Graph> (*build)(Arguments...)) {
  return [build](Arguments... arguments) { return Check(build(std::move(arguments)...)); };
}

void BindGraph(py::module_& module) {
  py::class_<Graph>(module, "Graph")
      .def_static("from_weights", Builder(Graph::FromWeights))
      .def_static(
          "from_edges",
          [](int size, const std::vector<std::tuple<int, int, std::optional<double>>>& given) {
            std::vector<topology::Edge> edges;
            for (const auto& [from, to, weight] : given) edges.push_back({from, to, weight});
            return Check(Graph::FromEdges(size, edges));
          })
      .def_static("read_edge_list", Builder(topology::ReadEdgeList))
      .def_static("exponential", Builder(Graph::Exponential))
      .def_static("symmetric_exponential", Builder(Graph::SymmetricExponential))
      .def_static("ring", Builder(Graph::Ring))
      .def_static("complete", Builder(Graph::Complete))
      .def_static("grid", Builder(Graph::Grid))
      .def_static("star", Builder(Graph::Star))
      .def_property_readonly("size", &Graph::size)
      .def("weights", &Graph::weights)
      .def("in_neighbors", &Graph::InNeighbors)
      .def("out_neighbors", &Graph::OutNeighbors)
      .def("one_peer", [](const Graph& graph, int rank,
                          size_t step) { return ToTuple(graph.OnePeer(rank, step)); })
      .def("spectral_gap", &Graph::SpectralGap, py::call_guard<py::gil_scoped_release>());
  module.attr("MAX_GRAPH_RANKS") = topology::kMaxRanks;
}

// `gradient()` reads `weights` and returns a view of the gradient, which it keeps alive.
std::vector<double> RunDiffusion(Group& group, const topology::DiffusionOptions& options,
                                 const py::function& gradient, MutableTensorView weights) {
  const auto evaluate = [&](TensorView /*weights*/, MutableTensorView out) {
    const py::gil_scoped_acquire acquire;
    Convert(gradient().cast<MutableTensorView>(), out);
    return absl::OkStatus();
  };
  return Check(Unlocked([&] { return group.Diffuse(options, evaluate, weights); }));
}

}  // namespace

void BindTopology(py::module_& module) {
  BindGraph(module);
  module.def("set_topology", [](Group& group, const Graph& graph, bool weighted) {
    Check(Unlocked([&] { return group.SetTopology(graph, weighted); }));
  });
  module.def("usual_mixing",
             [](const Group& group) { return ToTuple(Check(group.UsualMixing())); });
  module.def("neighbor_allreduce",
             [](Group& group, MutableTensorView values, const std::vector<int64_t>& shape,
                const std::optional<MixingTuple>& given) {
               const auto mixing = given ? std::optional(ToMixing(*given)) : std::nullopt;
               Check(Unlocked([&] { return group.NeighborAllReduce(values, shape, mixing); }));
             });
  py::class_<NeighborMixer>(module, "NeighborMixer")
      .def(py::init([](Group& group, MutableTensorView start, const Compressor& compressor,
                       std::optional<double> rate) {
             return Check(
                 Unlocked([&] { return NeighborMixer::Create(group, start, compressor, rate); }));
           }),
           py::keep_alive<1, 2>())
      .def("mix", [](NeighborMixer& mixer, MutableTensorView values) {
        Check(Unlocked([&] { return mixer.Mix(values); }));
      });
  py::native_enum<DiffusionMethod>(module, "DiffusionMethod", "enum.Enum")
      .value("diffusion", DiffusionMethod::kDiffusion)
      .value("exact_diffusion", DiffusionMethod::kExactDiffusion)
      .value("gradient_tracking", DiffusionMethod::kGradientTracking)
      .finalize();
  py::class_<topology::DiffusionOptions>(module, "DiffusionOptions")
      .def(py::init<DiffusionMethod, double, int64_t, bool, std::vector<double>>());
  module.def("diffuse", RunDiffusion);
}

}  // namespace gradwire::python
