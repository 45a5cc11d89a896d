// The module that coterie/jax/_runtime.py loads.
#include "xla/groups.hpp"
#include "xla/handler.hpp"

namespace coterie::jax {
namespace {

PyObject* add_group(PyObject*, PyObject* arguments) try {
  long long number;
  PyObject *capsule, *reference, *describe;
  if (!PyArg_ParseTuple(arguments, "LOOO", &number, &capsule, &reference, &describe))
    return nullptr;
  void* const communicator = PyCapsule_GetPointer(capsule, "coterie.communicator");
  if (!communicator) return nullptr;
  Group::add(number, std::make_shared<Group>(static_cast<coterie_communicator*>(communicator),
                                             reference, describe));
  Py_RETURN_NONE;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyObject* remove_group(PyObject*, PyObject* arguments) {
  long long number;
  if (!PyArg_ParseTuple(arguments, "L", &number)) return nullptr;
  Group::remove(number);
  Py_RETURN_NONE;
}

PyObject* handler(PyObject*, PyObject*) {
  return PyCapsule_New(reinterpret_cast<void*>(handle), nullptr, nullptr);
}

PyMethodDef methods[] = {
    {"add_group", add_group, METH_VARARGS},
    {"remove_group", remove_group, METH_VARARGS},
    {"handler", handler, METH_NOARGS},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "coterie_xla", nullptr, -1, methods};

template <class Table>
const Table* table(PyObject* native, const char* attribute, const char* name) {
  PyObject* const capsule = PyObject_GetAttrString(native, attribute);
  void* const pointer = capsule ? PyCapsule_GetPointer(capsule, name) : nullptr;
  Py_XDECREF(capsule);
  return static_cast<const Table*>(pointer);
}

}  // namespace
}  // namespace coterie::jax

PyMODINIT_FUNC PyInit_coterie_xla() {
  using namespace coterie::jax;
  PyObject* const native = PyImport_ImportModule("coterie._native");
  if (!native) return nullptr;
  core = table<coterie_interface>(native, "INTERFACE", "coterie.interface");
  if (core) python = table<coterie_python>(native, "PYTHON_INTERFACE", "coterie.python");
  Py_DECREF(native);
  if (!python) return nullptr;
  if (core->version == COTERIE_INTERFACE_VERSION) return PyModule_Create(&definition);
  return PyErr_Format(PyExc_ImportError, "it was built for another Coterie");
}
