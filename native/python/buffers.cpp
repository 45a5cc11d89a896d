// coterie._native.buffers: mpi4py's ways of writing a buffer, as views that a Group takes. The
// usual ones are read here, and coterie/mpi/_buffers.py has the rest and all the complaints.
#include <nanobind/stl/vector.h>

#include "communicator/array.hpp"
#include "python/arrays.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

// Where the numbers of one item of a datatype lie. It has no `strides` if they lie end to end.
struct ItemLayout {
  nb::object dtype;
  npy_intp extent, span;  // in bytes: to the next item, and to the end of this one's last number
  std::vector<npy_intp> shape, strides;
};

PyArray_Descr* byte_dtype;
PyObject *state_name, *layout_name;

PyArray_Descr* descr_of(nb::handle dtype) { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }

bool is_memory(PyObject* value, bool writes) {
  if (!PyArray_CheckExact(value)) return false;
  PyArrayObject* const array = as_array(value);
  return PyArray_ISONESEGMENT(array) && (!writes || PyArray_ISWRITEABLE(array)) &&
         !PyDataType_REFCHK(PyArray_DESCR(array));
}

nb::object view_of(nb::handle memory, PyArray_Descr* dtype, int ndim, const npy_intp* shape,
                   const npy_intp* strides, npy_intp offset) {
  Py_INCREF(dtype);
  nb::object view = checked(
      PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, strides, data_of(memory) + offset,
                           PyArray_FLAGS(as_array(memory)) & NPY_ARRAY_WRITEABLE, nullptr));
  PyArray_SetBaseObject(as_array(view), memory.inc_ref().ptr());
  return view;
}

nb::object vector_of(nb::handle memory, PyArray_Descr* dtype, npy_intp length, npy_intp offset) {
  PyArrayObject* const array = as_array(memory);
  const bool is_that = offset == 0 && PyArray_NDIM(array) == 1 && PyArray_DESCR(array) == dtype &&
                       PyArray_DIM(array, 0) == length;
  return is_that ? nb::borrow(memory) : view_of(memory, dtype, 1, &length, nullptr, offset);
}

// Gives null if the items don't fit the memory.
nb::object items_of(nb::handle memory, const ItemLayout& layout, npy_intp count, npy_intp offset,
                    bool as_bytes) {
  const npy_intp room = npy_intp(size_of(memory)) - offset;
  if (count == 0) offset = 0;
  if (count < 0 || offset < 0) return {};
  if (count > 0 &&
      (room < layout.span || (layout.extent && count - 1 > (room - layout.span) / layout.extent))) {
    return {};
  }
  PyArray_Descr* const dtype = as_bytes ? byte_dtype : descr_of(layout.dtype);
  if (layout.strides.empty() || count == 0)
    return vector_of(memory, dtype, count * layout.extent / PyDataType_ELSIZE(dtype), offset);
  SmallVector<npy_intp, 4> shape, strides;
  shape.push_back(count), strides.push_back(layout.extent);
  shape.append(layout.shape), strides.append(layout.strides);
  if (as_bytes) shape.push_back(PyDataType_ELSIZE(descr_of(layout.dtype))), strides.push_back(1);
  return view_of(memory, dtype, shape.size(), shape.data(), strides.data(), offset);
}

// A bare array of numbers, `[array, datatype]` or `[array, count, datatype]`. Otherwise null.
nb::object read(PyObject* given, PyObject* datatype_class, bool writes, bool as_bytes) {
  if (is_memory(given, writes)) {
    PyArray_Descr* const own = PyArray_DESCR(as_array(given));
    if (!PyDataType_ISNUMBER(own) || PyDataType_ISBYTESWAPPED(own)) return {};
    PyArray_Descr* const dtype = as_bytes ? byte_dtype : own;
    return vector_of(given, dtype, size_of(given) / PyDataType_ELSIZE(dtype), 0);
  }
  if (!PyList_CheckExact(given) && !PyTuple_CheckExact(given)) return {};
  const Py_ssize_t length = PySequence_Fast_GET_SIZE(given);
  PyObject** const items = PySequence_Fast_ITEMS(given);
  if (length < 2 || length > 3 || !is_memory(items[0], writes) ||
      nb::handle(items[length - 1]).type().ptr() != datatype_class ||
      (length == 3 && !PyLong_CheckExact(items[1]))) {
    return {};
  }
  const nb::object state = checked(PyObject_GetAttr(items[length - 1], state_name));
  const nb::object found = checked(PyObject_GetAttr(state.ptr(), layout_name));
  if (found.is_none()) return {};
  const ItemLayout& layout = nb::cast<const ItemLayout&>(found);
  const npy_intp size = size_of(items[0]);
  int overflow;
  const npy_intp count = length == 3 ? PyLong_AsLongAndOverflow(items[1], &overflow)
                         : layout.extent && size % layout.extent == 0 ? size / layout.extent
                                                                      : -1;
  return items_of(items[0], layout, count, 0, as_bytes);
}

// `self` is the class of datatypes, and the function for the buffers that need Python.
template <bool kWrites, bool kAsBytes>
PyObject* reader(PyObject* self, PyObject* given) {
  return to_python([&] {
    if (nb::object view = read(given, PyTuple_GET_ITEM(self, 0), kWrites, kAsBytes)) return view;
    return nb::handle(PyTuple_GET_ITEM(self, 1))(nb::handle(given), kWrites, kAsBytes);
  });
}

PyMethodDef readers[2][2] = {
    {{"read", reader<false, false>, METH_O}, {"read", reader<false, true>, METH_O}},
    {{"read", reader<true, false>, METH_O}, {"read", reader<true, true>, METH_O}}};

const Submodule submodule("buffers", [](nb::module_& module) {
  byte_dtype = PyArray_DescrFromType(NPY_UINT8);
  state_name = PyUnicode_InternFromString("_state");
  layout_name = PyUnicode_InternFromString("layout");
  nb::class_<ItemLayout>(module, "ItemLayout")
      .def("__init__", [](ItemLayout* self, nb::object dtype, npy_intp extent, npy_intp span,
                          std::vector<npy_intp> shape, std::vector<npy_intp> strides) {
        if (!PyArray_DescrCheck(dtype.ptr()) || !PyDataType_ELSIZE(descr_of(dtype)) ||
            shape.size() != strides.size()) {
          throw nb::type_error("not a dtype, or not a stride for each axis");
        }
        new (self) ItemLayout{std::move(dtype), extent, span, std::move(shape), std::move(strides)};
      });
  module.def("items_of", [](nb::handle memory, const ItemLayout& layout, npy_intp count,
                            npy_intp offset, bool as_bytes) {
    if (!is_memory(memory.ptr(), false)) throw nb::type_error("not a contiguous array");
    nb::object view = items_of(memory, layout, count, offset, as_bytes);
    return view ? view : nb::none();
  });
  module.def("reader", [](nb::type_object datatype, nb::callable rest, bool writes, bool as_bytes) {
    return checked(
        PyCFunction_New(&readers[writes][as_bytes], nb::make_tuple(datatype, rest).ptr()));
  });
});

}  // namespace
}  // namespace coterie
