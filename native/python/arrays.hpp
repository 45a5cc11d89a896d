// The memory of NumPy arrays, for the bindings that work on it directly.
#pragma once

#include <span>
#include <stdexcept>

#include "python/interpreter.hpp"

namespace coterie {

// Python has checked the arguments. These checks keep a fault there from reaching memory.
inline std::span<std::byte> bytes_of(nb::handle array, bool written = false) {
  if (!PyArray_Check(array.ptr()) || !PyArray_ISCARRAY_RO(as_array(array)) ||
      (written && !PyArray_ISWRITEABLE(as_array(array)))) {
    throw std::logic_error("not a plain array");
  }
  return {static_cast<std::byte*>(PyArray_DATA(as_array(array))),
          static_cast<std::size_t>(PyArray_NBYTES(as_array(array)))};
}

}  // namespace coterie
