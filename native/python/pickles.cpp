// Objects as bytes. A little plain data goes to `marshal`, which takes a third of pickle's time
// for it, and all else to Python.
#include <Python.h>
#include <marshal.h>

#include "communicator/planner.hpp"
#include "python/hooks.hpp"
#include "python/operands.hpp"

namespace coterie {
namespace {

constinit Hook loads("pickle", "loads");
constinit Hook pack("coterie._arrays.pickles", "pack");
constinit Hook unpack_in_python("coterie._arrays.pickles", "unpack");
constinit Hook pack_signed("coterie._arrays.pickles", "pack_signed");
constinit Hook unpack_signed("coterie._arrays.pickles", "unpack_signed");

constexpr std::byte kPickleStart{0x80};
constexpr int kMarshalVersion = 4;  // that of every Python from 3.4 on
constexpr int kLongestText = 1 << 20;
// Beyond these, looking costs as much as it saves. They also end a list that holds itself.
constexpr int kMostItems = 1024, kDeepest = 16;

bool is_plain(PyObject* value, int& budget, int depth) {
  if (--budget < 0) return false;
  const PyTypeObject* const type = Py_TYPE(value);
  if (type == &PyUnicode_Type) return PyUnicode_GET_LENGTH(value) <= kLongestText;
  if (type == &PyBytes_Type) return PyBytes_GET_SIZE(value) <= kLongestText;
  if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type || value == Py_None)
    return true;
  if (depth == kDeepest) return false;
  const auto holds_plain = [&](PyObject* item) { return is_plain(item, budget, depth + 1); };
  if (type == &PyList_Type || type == &PyTuple_Type) {
    return std::all_of(PySequence_Fast_ITEMS(value),
                       PySequence_Fast_ITEMS(value) + PySequence_Fast_GET_SIZE(value), holds_plain);
  }
  if (type != &PyDict_Type) return false;
  PyObject *key, *item;
  for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) {
    if (!holds_plain(key) || !holds_plain(item)) return false;
  }
  return true;
}

nb::bytes key_of(const Planner& planner) {
  return nb::bytes(planner.signing_key.data(), planner.signing_key.size());
}

}  // namespace

nb::object pickle(nb::handle value, Name name, const Planner& planner) {
  if (!planner.signing_key.empty()) return pack_signed(value, name.str(), key_of(planner));
  int budget = kMostItems;
  if (!is_plain(value.ptr(), budget, 0)) return pack(value, name.str());
  return checked(PyMarshal_WriteObjectToString(value.ptr(), kMarshalVersion));
}

nb::object unpickle(nb::handle owner, std::byte* data, std::size_t size, const Planner& planner) {
  if (!planner.signing_key.empty())
    return unpack_signed(bytes_in(owner, data, size), key_of(planner));
  if (size == 0 || *data == std::byte{0}) return unpack_in_python(bytes_in(owner, data, size));
  if (*data != kPickleStart) {
    return checked(PyMarshal_ReadObjectFromString(reinterpret_cast<const char*>(data), size));
  }
  const bool is_short = size <= 4096;  // A copy is then quicker to make than a view.
  return loads(is_short ? nb::bytes(data, size) : bytes_in(owner, data, size));
}

}  // namespace coterie
