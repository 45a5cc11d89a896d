#include "torch/group.hpp"

namespace coterie::backend {
namespace {

// With the GIL.
Object in_python(const std::exception_ptr& error) {
  ::torch::translate_exception_to_python(error);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type), Py_XDECREF(traceback);
  return Object(value);
}

}  // namespace

Group::Group(Object its_delegate, coterie_communicator* borrowed)
    : delegate(std::move(its_delegate)),
      communicator(core->copy(borrowed)),
      rank(core->rank(borrowed)),
      size(core->size(borrowed)),
      needs_signatures(core->needs_signatures(borrowed)),
      object_(PyObject_GetAttrString(delegate.get(), "group")) {
  if (!communicator) throw std::bad_alloc();
}

void Group::refuse_if_inherited() const {
  if (is_inherited()) throw_from("forked");
}

void Group::heed_signals() const {
  if (python->check(object(), nullptr, 0)) throw_python_error();
}

void Group::throw_error_of(coterie_request* failed) const {
  const WithGil gil;
  python->set_error(object(), failed);
  throw_python_error();
}

void Group::throw_object(const Object& error) {
  PyErr_SetObject(PyExceptionInstance_Class(error.get()), error.get());
  throw_python_error();
}

void Group::raise(const std::exception_ptr& error) const {
  const WithGil gil;
  throw_from("for_torch", "(O)", in_python(error).get());
}

std::exception_ptr Group::for_future(const std::exception_ptr& error) const noexcept try {
  const WithGil gil;
  const Object found = in_python(error), recipe = delegate.call("recipe", "(O)", found.get());
  python_error made;
  const char* words;
  if (!PyArg_ParseTuple(recipe.get(), "OOs", &made.type, &made.value, &words)) {
    made.type = made.value = nullptr;
    throw_python_error();
  }
  Py_INCREF(made.type), Py_INCREF(made.value), made.message = words;
  return std::make_exception_ptr(std::move(made));
} catch (const std::exception&) {
  return std::current_exception();
}

bool Group::is_interruption(const std::exception_ptr& error) const {
  if (!python->is_main_thread()) return false;
  const WithGil gil;
  return delegate.call("is_interruption", "(O)", in_python(error).get()).get() == Py_True;
}

void Group::log(const std::exception_ptr& error, bool is_in_future) const noexcept {
  const WithGil gil;
  const pybind11::error_scope unrelated;
  try {
    delegate.call("log", "(Oi)", in_python(error).get(), int(is_in_future));
  } catch (python_error& second) {
    second.restore();
    PyErr_WriteUnraisable(delegate.get());
  }
}

}  // namespace coterie::backend
