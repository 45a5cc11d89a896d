// A native method of Group.
#pragma once

#include "python/arguments.hpp"

namespace coterie {

struct Method {
  static constexpr int kMostParameters = 10;

  // Sorts a vectorcall's arguments into their slots. False if they don't suit the signature.
  bool parse(PyObject* const* args, int given, PyObject* keywords, Arguments& arguments) const;
  // Calls its Python function.
  nb::object ask_python(nb::handle self, const Arguments& arguments) const;

  PyObject ob_base;
  vectorcallfunc call;
  PyObject* dict;
  PyObject* function;
  Kind kind;  // kOther if it always asks its function
  bool collective;
  // The function's parameters, after the group.
  int count, positional, required;
  PyObject* names[kMostParameters];
  Slot slots[kMostParameters];
};

extern PyTypeObject* method_type;

}  // namespace coterie
