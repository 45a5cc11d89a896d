// The module that coterie/torch/_backend loads.
//
// It hands no object to Python itself. It puts a backend into a process group that Python has
// registered, and torch's own bindings take it out. So it need not match torch's pybind11.
#include <pthread.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "torch/backend.hpp"

namespace coterie::backend {
namespace {

template <class T>
T* unwrap(PyObject* capsule, const char* name) {
  void* const pointer = PyCapsule_GetPointer(capsule, name);
  if (!pointer) throw_python_error();
  return static_cast<T*>(pointer);
}

PyObject* attach(PyObject*, PyObject* arguments) {
  HANDLE_TH_ERRORS
  const char* holder;
  PyObject *delegate, *communicator;
  double timeout;
  int shares;
  if (!PyArg_ParseTuple(arguments, "sOOdp", &holder, &delegate, &communicator, &timeout, &shares)) {
    return nullptr;
  }
  auto shared = std::make_shared<Shared>(
      Object(Py_NewRef(delegate)),
      unwrap<coterie_communicator>(communicator, "coterie.communicator"), timeout);
  c10d::resolve_process_group(holder)->setBackend(
      at::kCPU, c10d::ProcessGroup::CUSTOM,
      c10::make_intrusive<Backend>(std::move(shared), shares));
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyObject* finish_all(PyObject*, PyObject*) {
  HANDLE_TH_ERRORS
  Backend::finish_all();
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyMethodDef methods[] = {
    {"attach", attach, METH_VARARGS},
    {"finish_all", finish_all, METH_NOARGS},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "coterie_torch", nullptr, -1, methods};

}  // namespace
}  // namespace coterie::backend

PyMODINIT_FUNC PyInit_coterie_torch() {
  using namespace coterie::backend;
  HANDLE_TH_ERRORS
  // torch's python_error takes the GIL through pybind11, whose first use keeps the caller's thread
  // state for good. That of a thread of the backend's lasts only while it holds the GIL.
  const pybind11::gil_scoped_acquire first_use;
  const Object native(PyImport_ImportModule("coterie._native"));
  const auto capsule = [&](const char* name) {
    return Object(PyObject_GetAttrString(native.get(), name));
  };
  core = unwrap<coterie_interface>(capsule("INTERFACE").get(), "coterie.interface");
  python = unwrap<coterie_python>(capsule("PYTHON_INTERFACE").get(), "coterie.python");
  TORCH_CHECK(core->version == COTERIE_INTERFACE_VERSION, "it was built for another Coterie");
  pthread_atfork(nullptr, nullptr, [] { Sequencer::forget_all(), WithoutGil::forget_threads(); });
  return PyModule_Create(&definition);
  END_HANDLE_TH_ERRORS
}
