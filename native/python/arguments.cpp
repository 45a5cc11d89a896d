#include "python/arguments.hpp"

#include <cmath>

#include "python/hooks.hpp"

namespace coterie {
namespace {

constexpr char kChecks[] = "coterie._arrays.checks";
constinit Hook check_flag(kChecks, "flag"), check_rank(kChecks, "rank"),
    check_axis(kChecks, "axis"), check_integer(kChecks, "integer_of_64_bits"),
    check_counts(kChecks, "counts"), check_ranks(kChecks, "ranks"),
    check_by_rank(kChecks, "by_rank"), check_op_name("coterie._calls.ops", "op_name");

constexpr std::pair<const char*, Slot> kNames[] = {{"x", kInput},
                                                   {"xs", kInput},
                                                   {"obj", kInput},
                                                   {"objs", kInput},
                                                   {"color", kInput},
                                                   {"buffer", kInput},
                                                   {"key", kNumber},
                                                   {"op", kOp},
                                                   {"out", kOutput},
                                                   {"root", kPeer},
                                                   {"dst", kPeer},
                                                   {"src", kPeer},
                                                   {"counts", kCounts},
                                                   {"sources", kCounts},
                                                   {"layout", kLayout},
                                                   {"exclusive", kFlag},
                                                   {"periodic", kFlag},
                                                   {"synchronous", kFlag},
                                                   {"poll", kFlag},
                                                   {"axis", kAxis},
                                                   {"split_axis", kAxis},
                                                   {"concat_axis", kConcatAxis},
                                                   {"return_counts", kWithCounts},
                                                   {"return_source", kWithCounts},
                                                   {"return_tag", kWithTag},
                                                   {"tag", kNumber},
                                                   {"by", kNumber},
                                                   {"timeout", kTimeout},
                                                   {"async_op", kAsync}};

template <class Numbers>
bool read_integers(PyObject* values, Numbers& into, std::int64_t limit) {
  into.clear();
  const auto add = [&](std::int64_t number) {
    return into.push_back(number), 0 <= number && number < limit;
  };
  if (PyList_CheckExact(values) || PyTuple_CheckExact(values)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(values); ++i) {
      if (!add(plain_integer(PySequence_Fast_GET_ITEM(values, i)).value_or(-1))) return false;
    }
    return true;
  }
  PyArrayObject* const array = as_array(values);
  if (!PyArray_CheckExact(values) || PyArray_NDIM(array) != 1 || !PyArray_ISINTEGER(array) ||
      !PyArray_ISBEHAVED_RO(array) || PyArray_ITEMSIZE(array) < 4) {
    return false;
  }
  // An unsigned one that looks negative goes to Python too.
  for (npy_intp i = 0; i < PyArray_DIM(array, 0); ++i) {
    const void* const at = PyArray_GETPTR1(array, i);
    if (!add(PyArray_ITEMSIZE(array) == 4 ? *static_cast<const std::int32_t*>(at)
                                          : *static_cast<const std::int64_t*>(at)))
      return false;
  }
  return true;
}

}  // namespace

std::optional<std::int64_t> plain_integer(PyObject* value) {
  nb::object converted;
  if (!PyLong_CheckExact(value)) {
    if (!PyArray_IsScalar(value, Integer) || PyArray_IsScalar(value, Timedelta)) return {};
    value = (converted = checked(PyNumber_Index(value))).ptr();
  }
  int overflow;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow ? std::nullopt : std::optional(number);
}

bool plain_integers(PyObject* values, SmallVector<std::int64_t, 4>& into) {
  return read_integers(values, into, INT64_MAX);
}

Slot slot_named(PyObject* name) {
  static PyObject* const slots = [] {
    nb::dict all;
    for (const auto& [each, slot] : kNames) all[each] = int{slot};
    return all.release().ptr();
  }();
  PyObject* const found = PyDict_GetItem(slots, name);
  return found ? static_cast<Slot>(PyLong_AsLong(found)) : kSlots;
}

COTERIE_HOT ReduceOp Arguments::op() const {
  PyObject* const value = (*this)[kOp];
  if (!value) return ReduceOp::kSum;
  if (PyUnicode_Check(value) && PyUnicode_IS_ASCII(value)) {
    const std::string_view name(static_cast<const char*>(PyUnicode_DATA(value)),
                                PyUnicode_GET_LENGTH(value));
    const auto found = std::ranges::find(kOpNames, name);
    if (found != std::end(kOpNames)) return static_cast<ReduceOp>(found - kOpNames);
  }
  check_op_name(nb::handle(value));
  throw nb::value_error("unknown op");
}

COTERIE_HOT bool Arguments::flag(Slot slot, const char* name) const {
  PyObject* const value = (*this)[slot];
  if (!value || PyBool_Check(value)) return value == Py_True;
  return nb::cast<bool>(check_flag(nb::handle(value), name));
}

int Arguments::rank(const char* name, int size) const {
  PyObject* const value = (*this)[kPeer];
  const std::int64_t number = value ? plain_integer(value).value_or(-1) : 0;
  return 0 <= number && number < size ? number
                                      : nb::cast<int>(check_rank(nb::handle(value), name, size));
}

COTERIE_HOT int Arguments::axis(Slot slot, const char* name, int ndim) const {
  PyObject* const value = (*this)[slot];
  if (!value) return 0;
  const std::int64_t number = plain_integer(value).value_or(ndim);
  if (-ndim <= number && number < ndim) return number < 0 ? number + ndim : number;
  return nb::cast<int>(check_axis(nb::handle(value), name, ndim));
}

std::int64_t Arguments::integer(const char* name, std::int64_t otherwise) const {
  PyObject* const value = (*this)[kNumber];
  if (!value) return otherwise;
  const std::optional<std::int64_t> number = plain_integer(value);
  return number ? *number : nb::cast<std::int64_t>(check_integer(nb::handle(value), name));
}

void Arguments::counts(SmallVector<std::int64_t, 4>& into, int size,
                       std::optional<std::int64_t> length) const {
  if (is_none(kCounts)) return;
  PyObject* const values = (*this)[kCounts];
  if (read_integers(values, into, length ? *length + 1 : INT64_MAX) && std::ssize(into) == size) {
    if (!length) return into.clear();
    std::int64_t rest = *length;
    for (const std::int64_t count : into) rest = std::max<std::int64_t>(rest - count, -1);
    if (rest == 0) return;
  }
  const nb::object checked =
      check_counts(nb::handle(values), size, length ? nb::cast(*length) : nb::none());
  length ? void(read_integers(checked.ptr(), into, *length + 1)) : into.clear();
}

void Arguments::lengths(SmallVector<std::int64_t, 4>& into, int size) const {
  PyObject* const values = (*this)[kCounts];
  if (read_integers(values, into, INT64_MAX) && std::ssize(into) == size) return;
  const nb::object checked = check_counts(nb::handle(values), size, nb::none());
  require(read_integers(checked.ptr(), into, INT64_MAX), "an entry of counts is too large");
}

void read_ranks(PyObject* values, const char* name, int size, SmallVector<int, 4>& into) {
  if (read_integers(values, into, size)) {
    SmallVector<int, 4> sorted = into;
    std::ranges::sort(sorted);
    if (std::ranges::adjacent_find(sorted) == sorted.end()) return;
  }
  read_integers(check_ranks(nb::handle(values), name, size).ptr(), into, size);
}

nb::object by_rank(PyObject* values, const char* name, int size) {
  if (values && PyList_CheckExact(values) && PyList_GET_SIZE(values) == size) {
    return checked(PyList_GetSlice(values, 0, size));
  }
  return check_by_rank(nb::handle(values ? values : Py_None), name, size);
}

Nanos parse_timeout(PyObject* object) {
  const double seconds = PyBool_Check(object) ? -1 : PyFloat_AsDouble(object);
  if (PyBool_Check(object) || (seconds == -1 && PyErr_Occurred())) {
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "timeout must be a number of seconds, not %R", object);
    throw nb::python_error();
  }
  if (!(seconds >= 0)) {
    PyErr_Format(PyExc_ValueError, "timeout must be zero or more seconds, not %R", object);
    throw nb::python_error();
  }
  return seconds * kSecond >= static_cast<double>(kNever) ? kNever
                                                          : std::llround(seconds * kSecond);
}

}  // namespace coterie
