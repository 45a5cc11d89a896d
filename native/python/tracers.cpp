#include "python/tracers.hpp"

#include "python/hooks.hpp"

namespace coterie::tracers {
namespace {

constinit Hook list_probes("coterie._tracers", "probes");
constinit Hook intercept_in_python("coterie._tracers", "intercept");
constinit Hook refuse_in_python("coterie._tracers", "refuse");

PyObject* probes;  // a tuple of (function, what it gives if its tracer is idle)
Py_ssize_t probed_size = -1;

}  // namespace

bool probe() {
  if (const Py_ssize_t size = PyDict_GET_SIZE(modules); size != probed_size) {
    Py_XSETREF(probes, list_probes().release().ptr());
    probed_size = size;
    harmless_size = PyTuple_GET_SIZE(probes) ? -1 : size;
  }
  const nb::object all = nb::borrow(probes);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(all.ptr()); ++i) {
    PyObject* const pair = PyTuple_GET_ITEM(all.ptr(), i);
    const nb::object found = checked(PyObject_CallNoArgs(PyTuple_GET_ITEM(pair, 0)));
    const int is_idle = PyObject_RichCompareBool(found.ptr(), PyTuple_GET_ITEM(pair, 1), Py_EQ);
    if (is_idle < 0) throw nb::python_error();
    if (!is_idle) return true;
  }
  return false;
}

nb::object intercept(nb::handle function, PyObject* const* args, std::size_t count,
                     PyObject* names) {
  nb::list positional;
  nb::dict named;
  for (std::size_t i = 0; i < count; ++i) positional.append(nb::handle(args[i]));
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
    named[PyTuple_GET_ITEM(names, i)] = nb::handle(args[count + i]);
  }
  nb::object result = intercept_in_python(function.attr("__name__"), positional, named);
  return result.is(Py_NotImplemented) ? nb::object() : result;
}

void refuse(nb::handle function) { refuse_in_python(function.attr("__qualname__")); }

void bind(nb::module_& module) {
  modules = Py_NewRef(PyImport_GetModuleDict());
  module.def(
      "refuse_if_traced",
      [](nb::handle call) {
        if (may_be_active()) refuse_in_python(call);
      },
      nb::arg().none());
  // torch.compile binds a method only if it can read in Python how that is done. The type's slot
  // stays as it is, and that is what the interpreter uses.
  const nb::handle type = module.attr("Method");
  auto* const method = reinterpret_cast<PyTypeObject*>(type.ptr());
  nb::handle(method->tp_dict)["__get__"] = nb::module_::import_("coterie._tracers").attr("bind");
  PyType_Modified(method);
}

}  // namespace coterie::tracers
