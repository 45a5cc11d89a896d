// A native method of Group.
#pragma once

#include "python/interpreter.hpp"

namespace coterie {

struct Method {
  PyObject ob_base;
  vectorcallfunc call;
  PyObject* dict;
  PyObject* prepare;
  PyObject* simplify;  // or null
  bool collective;
  bool ignores_autograd;  // takes tensors that require grad, and writes without telling
};

extern PyTypeObject* method_type;

}  // namespace coterie
