// coterie._native.arena: shared arrays, for processes that are not ranks of one world.
#include "transport/arena.hpp"

#include <nanobind/stl/optional.h>

#include "python/interpreter.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

std::optional<std::uint64_t> locate(nb::handle array) {
  if (!PyArray_Check(array.ptr())) throw nb::type_error("not an array");
  return Arena::get().locate(static_cast<std::byte*>(PyArray_DATA(as_array(array))),
                             PyArray_NBYTES(as_array(array)));
}

nb::object bytes_at(nb::handle_t<ArenaView> view, std::uint64_t offset, std::size_t size) {
  std::byte* const data = nb::cast<ArenaView&>(view).at(offset, size);
  npy_intp length = size;
  nb::object array = checked(PyArray_New(&PyArray_Type, 1, &length, NPY_UINT8, nullptr, data, 0,
                                         NPY_ARRAY_CARRAY_RO, nullptr));
  PyArray_SetBaseObject(as_array(array), view.inc_ref().ptr());
  return array;
}

const Submodule submodule("arena", [](nb::module_& module) {
  module.def("descriptor", [] { return Arena::get().segment()->get(); });
  module.def("locate", locate);
  nb::class_<ArenaView>(module, "View")
      .def("__init__", [](ArenaView* self, int fd) { new (self) ArenaView(os::Fd::adopt(fd)); })
      .def("at", bytes_at);
});

}  // namespace
}  // namespace coterie
