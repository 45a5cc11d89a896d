// The core and the interpreter, as the backend reaches them.
//
// A thread may take the GIL while it holds one of the backend's locks, and so must let go of the
// GIL before it takes one. Dropping a tensor can take the GIL too.
#pragma once

#include <Python.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>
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

// The scope of a call of the backend. Most of torch's bindings let go of the GIL, but not all.
//
// A daemon thread that went back to Python while the interpreter ends would abort the process. So
// once that is near, such a thread stops here for good.
class WithoutGil {
 public:
  WithoutGil() {
    ++inside_;
    if (is_exiting_) stop_if_daemon();
  }
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (is_exiting_) stop_if_daemon();
    --inside_;
    if (state_) PyEval_RestoreThread(state_);
  }

  // For the thread that ends the interpreter, from within a scope.
  static void stop_daemons(std::chrono::steady_clock::time_point deadline) {
    is_exiting_ = is_spared = true;
    do {  // The first sleep is for those that have just left, and wait for the GIL.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    } while (inside_ > 1 && std::chrono::steady_clock::now() < deadline);
  }
  static void forget_threads() { inside_ = 0; }

  static inline thread_local bool is_spared = false;

 private:
  static void stop_if_daemon() {
    if (is_spared) return;
    for (--inside_;;) pause();
  }

  static inline std::atomic<int> inside_ = 0;
  static inline std::atomic<bool> is_exiting_ = false;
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
