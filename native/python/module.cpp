// coterie._native. Its stub, _native/__init__.pyi, says what each name is for.
#define COTERIE_IMPORTS_NUMPY
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "python/pending.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

// What a group is made from. A world's first group takes the world out of it.
struct Origin {
  std::shared_ptr<World> world;
  nb::object parent;
};

Origin open_world(int rank, Key key, std::vector<std::pair<std::string, int>> table,
                  std::vector<int> listening, bool crowded, const verbs::Fabric& fabric) {
  std::vector<os::Fd> listeners;
  for (const int fd : listening) listeners.push_back(os::Fd::adopt(fd));
  std::vector<os::Address> addresses;
  for (auto& [host, port] : table) addresses.push_back({std::move(host), port});
  return {std::make_shared<World>(rank, key, std::move(addresses), std::move(listeners), crowded,
                                  fabric)};
}

nb::tuple statistics(Group& group) {
  const Membership& membership = group.membership();
  nb::list calls, peers;
  for (const Membership::CallStats& stats : membership.call_stats) {
    calls.append(nb::make_tuple(stats.calls, stats.bytes, stats.waited * 1e-9));
  }
  for (int member = 0; member < membership.size(); ++member) {
    const PeerTraffic &collectives = membership.collectives[member],
                      &mail = membership.messages[member];
    peers.append(nb::make_tuple(collectives.sent.get() + mail.sent.get(),
                                collectives.received.get() + mail.received.get(),
                                membership.waited[member] * 1e-9));
  }
  return nb::make_tuple(calls, peers);
}

void bind_group(nb::module_& module) {
  nb::class_<Origin>(module, "Origin");
  module.def("open_world", open_world);

  nb::class_<Group>(module, "Group")
      .def("__init__",
           [](Group* self, Origin& origin, std::uint64_t id, std::vector<int> ranks,
              std::size_t depth, std::size_t bytes, std::size_t pair_buffer_bytes,
              nb::handle timeout) {
             const Nanos limit = parse_timeout(timeout.ptr());
             // Another thread may have closed the parent since, and ended the world with it.
             if (origin.parent) nb::inst_ptr<Group>(origin.parent)->check_open(origin.parent);
             new (self) Group(std::move(origin.world), id, std::move(ranks),
                              {depth, bytes, pair_buffer_bytes});
             self->timeout = limit;
           })
      .def("_origin",
           [](nb::pointer_and_handle<Group> self) {
             self.p->check_open(self.h);
             return Origin{self.p->world(), nb::borrow(self.h)};
           })
      .def("_is_closed", [](Group& self) { return self.is_closed() || self.is_inherited(); })
      .def("_start_counting", &Group::start_counting)
      .def("_refuse", &Group::refuse)
      .def("_abort", &Group::abort)
      .def("_break_off",
           [](Group& self, const std::string& during) {
             self.break_off(self.next_call(), during, kInterrupted);
           })
      .def("_count_unclaimed", [](Group& self, int change) { self.unclaimed += change; })
      .def("_waiting",
           [](Group& self, std::size_t most) {
             using Envelopes = std::vector<std::pair<int, std::int64_t>>;
             if (self.is_closed() || self.is_inherited()) return Envelopes();
             return self.world()->messages().waiting(self.membership(), most);
           })
      .def("_deliver",
           [](Group& self, bool is_failing) { return to_python(self.deliver(is_failing)); })
      .def("_leave",
           [](Group& self, const std::string& error) { return to_python(self.close(error)); })
      .def("_lost", &Group::lost)
      .def("_statistics", statistics);
}

nb::object shared_bytes(std::size_t size) {
  Arena& arena = Arena::get();
  Gil gil;
  gil.drop();
  std::byte* const data = arena.allocate(size);
  gil.take();
  return byte_array(data, size, [](void* memory) noexcept {
    Arena::get().free(static_cast<std::byte*>(memory));
  });
}

nb::object array_at(nb::object owner, std::uintptr_t address, nb::handle dtype,
                    const std::vector<npy_intp>& shape, std::vector<npy_intp> strides) {
  if (!PyArray_DescrCheck(dtype.ptr()) || shape.size() != strides.size()) {
    throw nb::type_error("not a dtype, or not a stride for each axis");
  }
  auto* const element = reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr());
  for (npy_intp& stride : strides) stride *= PyDataType_ELSIZE(element);
  nb::object array = checked(
      PyArray_NewFromDescr(&PyArray_Type, element, shape.size(), shape.data(), strides.data(),
                           reinterpret_cast<void*>(address), NPY_ARRAY_WRITEABLE, nullptr));
  PyArray_SetBaseObject(as_array(array), owner.release().ptr());
  return array;
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace
}  // namespace coterie

NB_MODULE(_native, module) {
  using namespace coterie;
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // a class keeps its methods for ever
  nb::register_exception_translator(translate);

  bind_recipes(module);
  bind_group(module);
  bind_pending(module);
  bind_methods(module);
  for (const Submodule* part : Submodule::all()) {
    nb::module_ submodule = module.def_submodule(part->name);
    part->bind(submodule);
  }

  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("LONGEST_FORM") = Messages::kLongestForm;
  module.def("finish_deliveries", [] {
    nb::list failures;
    for (const Undelivered& left : finish_deliveries()) failures.append(to_python(left));
    return failures;
  });
  // After the interpreter's own end, so that its files are flushed.
  module.def("fail_at_exit", [] {
    static pid_t process;
    process = getpid();
    std::atexit([] {
      if (getpid() == process) std::fflush(nullptr), _exit(1);
    });
  });
  module.def("array_at", array_at);
  module.def("shared_bytes", shared_bytes);
  module.def("is_shared", [](nb::handle array) {
    return PyArray_Check(array.ptr()) &&
           Arena::get().locate(static_cast<std::byte*>(PyArray_DATA(as_array(array))), 1);
  });
  module.def(
      "check_timeout", [](nb::handle timeout) { parse_timeout(timeout.ptr()); }, nb::arg().none());
  module.def("set_warning_delay",
             [](nb::handle delay) { warn_after = parse_timeout(delay.ptr()); });
  module.def("authenticate",
             [](Key key, std::vector<std::uint64_t> words) { return authenticate(key, words); });
}
