#include <bit>
#include <string>
#include <tuple>
#include <vector>

#include "gradwire/publication.h"
#include "pybind11/native_enum.h"
#include "worker/python/binding.h"

namespace gradwire::python {
namespace {

// A name, a shape, the number of a dtype, and whether it is a buffer.
using TensorTuples = std::vector<std::tuple<std::string, std::vector<int64_t>, uint8_t, bool>>;
// A name, a shape, the number of a dtype, whether it keeps that, and its state's names.
using PublishedTuples = std::vector<
    std::tuple<std::string, std::vector<int64_t>, uint8_t, bool, std::vector<std::string>>>;
// The number of a dtype, a shape and an address.
using ArrayTuples = std::vector<std::tuple<uint8_t, std::vector<int64_t>, uintptr_t>>;

std::vector<ModelTensor> ModelFrom(const TensorTuples& tuples) {
  std::vector<ModelTensor> model;
  for (const auto& [name, shape, type, buffer] : tuples) {
    model.push_back({name, shape, static_cast<experience::ElementType>(type),
                     buffer ? Role::kBuffer : Role::kParameter});
  }
  return model;
}

std::vector<ModelTensor> ModelFrom(const PublishedTuples& tuples) {
  std::vector<ModelTensor> model;
  for (const auto& [name, shape, type, keeps_type, state_names] : tuples) {
    model.push_back({name, shape, static_cast<experience::ElementType>(type), Role::kParameter,
                     keeps_type, state_names});
  }
  return model;
}

py::tuple Lent(const experience::Array& array) {
  return py::make_tuple(static_cast<int>(array.type), array.shape, array);
}

// For a thread that has released the GIL. An exception is raised when the outer call returns.
template <typename Call>
absl::Status CallPython(Call call) {
  const py::gil_scoped_acquire acquire;
  try {
    call();
    return absl::OkStatus();
  } catch (py::error_already_set& error) {
    error.restore();
    return absl::CancelledError("interrupted");
  }
}

void BindPublisher(py::module_& module) {
  py::class_<Publisher>(module, "Publisher")
      .def(py::init([](Group& group, const PublishedTuples& model, const std::string& name,
                       int threads, bool replace) {
        return Check(Unlocked(
            [&] { return Publisher::Open(group, ModelFrom(model), {name, threads, replace}); }));
      }))
      .def("roundings",
           [](const Publisher& publisher) {
             std::vector<std::optional<int>> types;
             for (const ModelTensor& tensor : publisher.model()) {
               types.push_back(tensor.keeps_type ? std::nullopt
                                                 : std::optional(static_cast<int>(tensor.type)));
             }
             return types;
           })
      .def("publish", [](Publisher& publisher, const ArrayTuples& tuples) {
        std::vector<experience::Array> values;
        for (const auto& [type, shape, address] : tuples) {
          values.push_back(
              {static_cast<experience::ElementType>(type), shape, std::bit_cast<char*>(address)});
        }
        return Check(Unlocked([&] { return publisher.Publish(values); }));
      });
}

void BindFollower(py::module_& module) {
  py::native_enum<WeightsSource>(module, "WeightsSource", "enum.Enum")
      .value("either", WeightsSource::kEither)
      .value("publisher", WeightsSource::kPublisher)
      .value("training", WeightsSource::kTraining)
      .finalize();
  py::class_<Follower>(module, "Follower")
      .def(py::init([](const TensorTuples& model, GroupOptions connection, const std::string& name,
                       WeightsSource source, bool strict, bool quiet, int threads,
                       const py::function& read_model, const py::function& checksum_model) {
             ServePython(connection);
             if (quiet) connection.on_wait = nullptr;
             // The package keeps the functions alive, where the garbage collector can see them.
             const auto read = [function = py::handle(read_model)](size_t place,
                                                                   const experience::Array& out) {
               return CallPython([&] { function(place, Lent(out)); });
             };
             const auto checksum = [function = py::handle(checksum_model)](
                                       size_t place,
                                       experience::ElementType type) -> absl::StatusOr<uint32_t> {
               uint32_t crc = 0;
               absl::Status called = CallPython(
                   [&] { crc = function(place, static_cast<int>(type)).cast<uint32_t>(); });
               if (!called.ok()) return called;
               return crc;
             };
             const FollowerOptions options = {connection, name, source,  strict,
                                              threads,    read, checksum};
             return Check(Unlocked([&] { return Follower::Open(ModelFrom(model), options); }));
           }),
           py::arg("model"), py::kw_only(), py::arg("connection"), py::arg("name"),
           py::arg("source"), py::arg("strict"), py::arg("quiet"), py::arg("threads"),
           py::arg("read_model"), py::arg("checksum_model"))
      .def("download",
           [](Follower& follower, uint64_t number, bool exact, std::optional<double> timeout) {
             return Check(Unlocked([&] { return follower.Download({number, exact, timeout}); }));
           })
      .def("download_next",
           [](Follower& follower) {
             return Check(Unlocked([&] { return follower.DownloadNext(); }));
           })
      .def("downloaded",
           [](const Follower& follower) { return Unlocked([&] { return follower.downloaded(); }); })
      .def("swap",
           [](Follower& follower, const py::function& write) {
             const auto lend = [&](std::span<const FollowedTensor> tensors) {
               return CallPython([&] {
                 py::list lent;
                 for (const auto& [place, values, changed] : tensors)
                   lent.append(py::make_tuple(place, Lent(values), changed));
                 write(lent);
               });
             };
             return Check(Unlocked([&] { return follower.Swap(lend); }));
           })
      .def("stats", [](const Follower& follower) { return StatsDict(follower.stats()); })
      .def("close", [](Follower& follower) { Unlocked([&] { follower.Close(); }); });
}

}  // namespace

void BindPublication(py::module_& module) {
  BindPublisher(module);
  BindFollower(module);
}

}  // namespace gradwire::python
