// While torch or JAX records a program, a call that merely ran would be left out of the record.
// coterie/_tracers.py decides what to do instead. This only tells, quickly, when to ask it.
#pragma once

#include "python/interpreter.hpp"

namespace coterie::tracers {

inline PyObject* modules;  // sys.modules
// Its size when it was last found to hold no library with a tracer, or else -1.
inline Py_ssize_t harmless_size = -1;

bool probe();
inline bool may_be_active() { return PyDict_GET_SIZE(modules) != harmless_size && probe(); }

// The result of a Group's method that a tracer has captured. It is null if the call is to be made
// as usual, and it throws if it can be neither. `args` are those of a vectorcall.
nb::object intercept(nb::handle function, PyObject* const* args, std::size_t count,
                     PyObject* names);
// For a call that no tracer can capture.
void refuse(nb::handle function);

void bind(nb::module_& module);

}  // namespace coterie::tracers
