// coterie._native. Its stub, _native/__init__.pyi, says what each name is for.
#define COTERIE_IMPORTS_NUMPY
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "python/arguments.hpp"
#include "python/group.hpp"
#include "python/submodules.hpp"
#include "python/tracers.hpp"

namespace coterie {
namespace {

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
  } catch (const BadArgument& error) {
    set_in_python(error);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace

void set_in_python(const BadArgument& error) {
  PyErr_SetObject(error.sort == BadArgument::kType ? PyExc_TypeError : PyExc_ValueError,
                  decode(error.what()).ptr());
}

void set_current_error() noexcept {
  try {
    translate(std::current_exception(), nullptr);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    const bool is_value = error.type() == nb::exception_type::value_error;
    PyErr_SetString(is_value ? PyExc_ValueError : PyExc_TypeError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

}  // namespace coterie

NB_MODULE(_native, module) {
  using namespace coterie;
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // a class keeps its methods for ever
  nb::register_exception_translator(translate);

  bind_planner(module);
  bind_group(module);
  bind_prepared(module);
  bind_envelope(module);
  bind_work(module);
  bind_interface(module);
  bind_methods(module);
  tracers::bind(module);
  for (const Submodule* part : Submodule::all()) {
    nb::module_ submodule = module.def_submodule(part->name);
    part->bind(submodule);
  }

  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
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
}
