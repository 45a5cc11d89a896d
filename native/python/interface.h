// What the binding adds to the core's C interface, for adapters that run in a Python process.
// coterie._native.PYTHON_INTERFACE is a capsule named "coterie.python" with one of these.
#pragma once

#include <Python.h>

#include "communicator/interface.h"

typedef struct {
  // Its context is a Group. It logs a wait that has grown long, and on the main thread runs signal
  // handlers; only for those does it take the GIL. If one raises, that error stays set. The request
  // may be null.
  coterie_interrupted check;
  // Whether this thread is the one that runs signal handlers. It needs no GIL.
  int (*is_main_thread)(void);
  // With the GIL: sets the error that the Group's own call would have raised.
  void (*set_error)(PyObject* group, coterie_request* failed);
  // As PyObject_CallObject, but torch.compile leaves the function alone.
  PyObject* (*call)(PyObject* function, PyObject* arguments);
} coterie_python;
