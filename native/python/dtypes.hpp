// Between NumPy's and torch's dtypes and the core's. Python is asked once about each.
#pragma once

#include "kernels/dtype.hpp"
#include "python/interpreter.hpp"

namespace coterie {

struct KnownDType {
  const DType* dtype;
  PyObject* numpy;  // NumPy's own, or for one of torch's that it lacks a stand-in
  bool has_gaps;    // bytes outside its fields
};

const KnownDType& known_numeric(Type type);
// Null if its bytes are swapped. Raises TypeError if it holds pointers.
const KnownDType* known_numpy(PyArray_Descr* dtype);
const KnownDType& known_torch(PyObject* dtype);
// NumPy's own for one of the core's, or null if that needs a library that may be missing.
PyObject* numpy_dtype(const DType& dtype);
// For a name that has come from another rank. Raises TypeError if there is no such dtype here.
const KnownDType* known_by_name(std::string_view name);

}  // namespace coterie
