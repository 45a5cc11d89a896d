// The memory of NumPy arrays, for the bindings that work on it directly.
#pragma once

#include <span>
#include <stdexcept>

#include "python/interpreter.hpp"

namespace coterie {

inline std::byte* data_of(nb::handle array) {
  return static_cast<std::byte*>(PyArray_DATA(as_array(array)));
}

// PyArray_NBYTES would be a call into NumPy.
inline std::size_t size_of(nb::handle object) {
  PyArrayObject* const array = as_array(object);
  std::size_t size = PyArray_ITEMSIZE(array);
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) size *= PyArray_DIM(array, axis);
  return size;
}

// Python has checked the arguments. These checks keep a fault there from reaching memory.
inline std::span<std::byte> bytes_of(nb::handle array, bool written = false) {
  if (!PyArray_Check(array.ptr()) || !PyArray_ISCARRAY_RO(as_array(array)) ||
      (written && !PyArray_ISWRITEABLE(as_array(array)))) {
    throw std::logic_error("not a plain array");
  }
  return {data_of(array), size_of(array)};
}

}  // namespace coterie
