#include <bit>
#include <string>
#include <vector>

#include "gradwire/replay.h"
#include "pybind11/native_enum.h"
#include "worker/python/binding.h"

namespace gradwire::python {
namespace {

using experience::Array;
using experience::ElementType;
using experience::Experience;
using experience::Packing;
using experience::Value;

// The package has replaced each tensor with a tuple of its dtype's number, shape and address.
Value ValueFrom(py::handle object) {
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::isinstance<py::bytes>(object)) return experience::Bytes{object.cast<std::string>()};
  if (py::isinstance<py::str>(object)) return object.cast<std::string>();
  if (py::isinstance<py::tuple>(object)) {
    auto [type, shape, address] =
        object.cast<std::tuple<uint8_t, std::vector<int64_t>, uintptr_t>>();
    return Array{static_cast<ElementType>(type), std::move(shape), std::bit_cast<char*>(address)};
  }
  experience::List list;
  for (py::handle entry : object) list.push_back(ValueFrom(entry));
  return list;
}

Experience ExperienceFrom(const py::dict& fields, const py::dict& info) {
  Experience out;
  for (auto [name, value] : fields) out.fields.emplace(name.cast<std::string>(), ValueFrom(value));
  for (auto [name, value] : info) out.info.emplace(name.cast<std::string>(), ValueFrom(value));
  return out;
}

py::object TextOf(const std::string& text) {
  return py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

// `make_tensor(dtype's number, shape, memory)` wraps an array without copying it.
py::object ToPython(const Value& value, const py::function& make_tensor) {
  if (const auto* array = value.As<Array>()) {
    return make_tensor(static_cast<int>(array->type), array->shape, *array);
  }
  if (const auto* list = value.As<experience::List>()) {
    py::list out;
    for (const Value& entry : *list) out.append(ToPython(entry, make_tensor));
    return out;
  }
  if (const auto* flag = value.As<bool>()) return py::bool_(*flag);
  if (const auto* whole = value.As<int64_t>()) return py::int_(*whole);
  if (const auto* real = value.As<double>()) return py::float_(*real);
  if (const auto* text = value.As<std::string>()) return TextOf(*text);
  if (const auto* bytes = value.As<experience::Bytes>()) return py::bytes(bytes->data);
  return py::none();
}

py::dict ToPython(const Experience& from, const py::function& make_tensor) {
  py::dict out;
  py::dict info;
  for (const auto& [name, value] : from.fields) out[TextOf(name)] = ToPython(value, make_tensor);
  for (const auto& [name, value] : from.info) info[TextOf(name)] = ToPython(value, make_tensor);
  out["info"] = info;
  return out;
}

py::tuple ToPython(const Sampled& sampled, const py::function& make_tensor) {
  return py::make_tuple(ToPython(sampled.batch, make_tensor), sampled.ids, sampled.weights);
}

Packing PackingOf(bool packed) { return packed ? Packing::kPacked : Packing::kPadded; }

py::dict CollateItems(const std::vector<std::pair<py::dict, py::dict>>& given, bool packed,
                      const experience::Declared& declared, const py::function& make_tensor) {
  std::vector<Experience> items;
  for (const auto& [fields, info] : given)
    items.emplace_back(ExperienceFrom(fields, info)).declared = declared;
  return ToPython(Check(Unlocked([&] { return Collate(items, PackingOf(packed)); })), make_tensor);
}

py::dict DescribeTable(ReplayBuffer& buffer) {
  const TableStats stats = Check(Unlocked([&] { return buffer.Describe(); }));
  py::dict out;
  out["items"] = stats.items;
  out["bytes"] = stats.bytes;
  out["limit"] = stats.limit;
  out["limit_bytes"] = stats.limit_bytes;
  out["appended"] = stats.appended;
  out["sampled"] = stats.sampled;
  out["evicted"] = stats.evicted;
  out["waits"] = stats.waits;
  out["groups"] = stats.groups;
  out["taken_groups"] = stats.taken_groups;
  out["stale_groups"] = stats.stale_groups;
  return out;
}

}  // namespace

void BindReplay(py::module_& module) {
  std::vector<std::string_view> type_names;
  for (int type = 0; type <= static_cast<int>(experience::kLastElementType); ++type) {
    type_names.push_back(ElementTypeName(static_cast<ElementType>(type)));
  }
  module.attr("ELEMENT_TYPES") = type_names;
  module.attr("MAX_LIST_DEPTH") = experience::kMaxListDepth;
  py::class_<Array>(module, "Memory", py::buffer_protocol()).def_buffer([](const Array& array) {
    // A follower lends arrays without an owner, which Python only reads.
    return py::buffer_info(const_cast<char*>(array.data), std::ssize(array.bytes()));
  });
  py::native_enum<experience::Per>(module, "Per", "enum.Enum")
      .value("token", experience::Per::kToken)
      .value("action", experience::Per::kAction)
      .value("item", experience::Per::kItem)
      .finalize();
  py::native_enum<WhenFull>(module, "WhenFull", "enum.Enum")
      .value("evict", WhenFull::kEvict)
      .value("wait", WhenFull::kWait)
      .finalize();
  module.def("collate", CollateItems);
  module.def("group_advantages",
             [](const std::vector<double>& rewards, const std::vector<int64_t>& groups, bool scale,
                double epsilon) {
               return Check(experience::GroupAdvantages(rewards, groups, scale, epsilon));
             });

  using Ids = std::vector<uint64_t>;
  using Priorities = std::vector<double>;
  py::class_<ReplayBuffer>(module, "ReplayBuffer")
      .def(py::init([](Group& group, const std::string& table, int sample_batch_size,
                       std::optional<int64_t> limit, std::optional<int64_t> limit_bytes,
                       bool packed, std::optional<uint64_t> seed, std::optional<WhenFull> when_full,
                       const experience::Declared& fields) {
        const ReplayOptions options = {
            sample_batch_size, limit, limit_bytes, PackingOf(packed), seed, when_full, fields};
        return Check(Unlocked([&] { return ReplayBuffer::Open(group, table, options); }));
      }))
      .def("append",
           [](ReplayBuffer& buffer, const py::dict& fields, const py::dict& info,
              const Priorities& priorities, const std::vector<int64_t>& groups,
              std::optional<uint64_t> version, std::optional<double> wait) {
             const Experience batch = ExperienceFrom(fields, info);
             return Check(Unlocked(
                 [&] { return buffer.AppendGroups(batch, {priorities, groups, version, wait}); }));
           })
      .def("take",
           [](ReplayBuffer& buffer, int groups, uint64_t min_version, std::optional<double> wait,
              const py::function& make_tensor) {
             return ToPython(
                 Check(Unlocked([&] { return buffer.Take({groups, min_version, wait}); })).batch,
                 make_tensor);
           })
      .def("sample",
           [](ReplayBuffer& buffer, std::optional<int> count, std::optional<double> wait,
              std::optional<double> exponent, const py::function& make_tensor) {
             return ToPython(
                 Check(Unlocked([&] { return buffer.Sample({count, wait, exponent}); })),
                 make_tensor);
           })
      .def("at",
           [](ReplayBuffer& buffer, int64_t index, const py::function& make_tensor) {
             return ToPython(Check(Unlocked([&] { return buffer.At(index); })), make_tensor);
           })
      .def("begin_pass",
           [](ReplayBuffer& buffer, int learner, int learners) {
             return Check(Unlocked([&] { return buffer.BeginPass(learner, learners); }));
           })
      .def("read",
           [](ReplayBuffer& buffer, const Ids& ids, const py::function& make_tensor) {
             return ToPython(Check(Unlocked([&] { return buffer.Read(ids); })), make_tensor);
           })
      .def("prioritize",
           [](ReplayBuffer& buffer, const Ids& ids, const Priorities& priorities) {
             Check(Unlocked([&] { return buffer.Prioritize(ids, priorities); }));
           })
      .def("normalize",
           [](ReplayBuffer& buffer, std::string_view field) {
             Check(Unlocked([&] { return buffer.Normalize(field); }));
           })
      .def("clear", [](ReplayBuffer& buffer) { Check(Unlocked([&] { return buffer.Clear(); })); })
      .def("describe", DescribeTable);
}

}  // namespace gradwire::python
