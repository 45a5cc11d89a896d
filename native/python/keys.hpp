// Keys as Python has them.
#pragma once

#include <algorithm>

#include "python/interpreter.hpp"
#include "transport/tls.hpp"

namespace coterie {

template <class Array = tls::Key>
Array key_from(const nb::bytes& bytes) {
  Array key;
  if (bytes.size() != key.size()) throw nb::value_error("a key has the wrong length");
  return std::copy_n(bytes.c_str(), key.size(), key.begin()), key;
}

}  // namespace coterie
