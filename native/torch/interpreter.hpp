// The core and the interpreter, as the backend reaches them.
//
// A thread may take the GIL while it holds one of the backend's locks, and so must let go of the
// GIL before it takes one. Dropping a tensor can take the GIL too.
#pragma once

#include <Python.h>
#include <torch/csrc/Exceptions.h>

#include <utility>

#include "python/interface.h"

namespace coterie::backend {

inline const coterie_interface* core;
inline const coterie_python* python;

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = PyGILState_Ensure();
};

// Most of torch's bindings let go of it themselves, but not all.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* const state_ = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
};

// Throws the error that is set on this thread. torch's bindings raise it again as it is.
[[noreturn]] inline void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);
}

// A reference that any thread may drop, at any time.
class Object {
 public:
  // Takes over a new reference, or throws the error that a null one stands for.
  explicit Object(PyObject* object) : object_(object) {
    if (!object) throw_python_error();
  }
  Object(Object&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  ~Object() {
    if (!object_ || !Py_IsInitialized()) return;
    const WithGil gil;
    Py_DECREF(object_);
  }

  PyObject* get() const { return object_; }
  // With the GIL. `format` is Py_BuildValue's, for a tuple.
  Object call(const char* method, const char* format = "()", auto... values) const {
    const Object arguments(Py_BuildValue(format, values...));
    const Object function(PyObject_GetAttrString(object_, method));
    return Object(python->call(function.get(), arguments.get()));
  }

 private:
  PyObject* object_;
};

}  // namespace coterie::backend
