// The interpreter and NumPy, as the bindings use them.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL coterie_numpy
#ifndef COTERIE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <string>

#include "os/os.hpp"

namespace coterie {

namespace nb = nanobind;

// The GIL of this thread, which it holds again by the end of the scope.
class Gil {
 public:
  ~Gil() { take(); }

  void drop() {
    if (!state_) state_ = PyEval_SaveThread();
  }
  void take() {
    if (!state_) return;
    // An interpreter that is shutting down ends a daemon thread here by unwinding its stack, which
    // would release Python objects without the GIL. Such a thread stops for good instead.
    struct Parking {
      bool armed = true;
      ~Parking() {
        while (armed) pause();
      }
    } parking;
    PyEval_RestoreThread(std::exchange(state_, nullptr));
    parking.armed = false;
  }

 private:
  PyThreadState* state_ = nullptr;
};

inline PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline bool is_true(nb::handle object) {
  const int truth = PyObject_IsTrue(object.ptr());
  if (truth < 0) throw nb::python_error();
  return truth;
}

// Text from another process, which may have been cut in the middle of a character.
inline nb::object decode(const std::string& text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

// An array of bytes that calls `release` on them when its last view is gone.
inline nb::object byte_array(std::byte* data, std::size_t size, void (*release)(void*) noexcept) {
  nb::capsule owner(data, release);
  npy_intp length = size;
  nb::object array = checked(PyArray_SimpleNewFromData(1, &length, NPY_UINT8, data));
  PyArray_SetBaseObject(as_array(array), owner.release().ptr());
  return array;
}

// Sets Python's error for the exception that is being handled.
void set_current_error() noexcept;

// For a function that the interpreter calls directly.
template <class Body>
[[gnu::always_inline]] inline PyObject* to_python(Body body) noexcept try {
  return nb::object(body()).release().ptr();
} catch (const std::exception&) {
  return set_current_error(), nullptr;
}

void bind_planner(nb::module_& module);
void bind_group(nb::module_& module);
void bind_prepared(nb::module_& module);
void bind_envelope(nb::module_& module);
void bind_interface(nb::module_& module);
void bind_work(nb::module_& module);
void bind_methods(nb::module_& module);

}  // namespace coterie
