// coterie._native.buffers: mpi4py's ways of writing a buffer, as views that a Group takes. The
// usual ones are read here, and coterie/mpi/_buffers.py has the rest and all the complaints.
#include <nanobind/stl/vector.h>

#include "communicator/array.hpp"
#include "python/arguments.hpp"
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

// A buffer as a program writes it. The count and the displacement are null where none is given.
struct Spec {
  // Returns false unless it is an array, alone or with a committed datatype, that suits the call.
  bool parse(PyObject* given, PyObject* datatype_class, bool writes) {
    memory = given;
    if (PyList_CheckExact(given) || PyTuple_CheckExact(given)) {
      Py_ssize_t length = PySequence_Fast_GET_SIZE(given);
      PyObject** const items = PySequence_Fast_ITEMS(given);
      if (length < 2 || length > 4) return false;
      if (nb::handle(items[length - 1]).type().ptr() == datatype_class) {
        const nb::object state = checked(PyObject_GetAttr(items[--length], state_name));
        owner = checked(PyObject_GetAttr(state.ptr(), layout_name));
        static const nb::handle layout_class = nb::type<ItemLayout>();
        if (!owner.type().is(layout_class)) return false;
        layout = nb::inst_ptr<ItemLayout>(owner);
      } else if (length > 2) {
        return false;
      }
      memory = items[0];
      if (length > 1) count = items[1];
      if (length > 2) displacement = items[2];
      if (length == 2 && PyTuple_CheckExact(count)) {
        if (PyTuple_GET_SIZE(count) != 2) return false;
        displacement = PyTuple_GET_ITEM(count, 1), count = PyTuple_GET_ITEM(count, 0);
      }
      if (count == Py_None) count = nullptr;
      if (displacement == Py_None) displacement = nullptr;
    }
    if (!is_memory(memory, writes)) return false;
    PyArray_Descr* const own = PyArray_DESCR(as_array(memory));
    extent = layout ? layout->extent : PyDataType_ELSIZE(own);
    size = size_of(memory);
    return layout ? extent > 0 : PyDataType_ISNUMBER(own) && !PyDataType_ISBYTESWAPPED(own);
  }

  // The items in each of some equal blocks, or -1.
  npy_intp count_of_each(npy_intp blocks) const {
    if (displacement) return -1;
    if (count) return plain_integer(count).value_or(-1);
    return size % extent || size / extent % blocks ? -1 : size / extent / blocks;
  }

  PyObject *memory, *count = nullptr, *displacement = nullptr;
  const ItemLayout* layout = nullptr;  // Without one, the items are the array's own numbers.
  nb::object owner;
  npy_intp extent, size;
};

nb::object read(const Spec& spec, bool as_bytes) {
  const npy_intp count = spec.count_of_each(1);
  if (spec.layout) return items_of(spec.memory, *spec.layout, count, 0, as_bytes);
  if (count < 0 || count > spec.size / spec.extent) return {};
  return as_bytes ? vector_of(spec.memory, byte_dtype, count * spec.extent, 0)
                  : vector_of(spec.memory, PyArray_DESCR(as_array(spec.memory)), count, 0);
}

// `Blocks` of coterie/mpi/_buffers.py, if they lie end to end from the start. Otherwise null.
nb::object read_blocks(const Spec& spec, Py_ssize_t blocks, bool varies) {
  if (blocks < 1 || (spec.layout && !spec.layout->strides.empty())) return {};
  SmallVector<std::int64_t, 4> counts, starts;
  if (!varies) {
    const npy_intp each = spec.count_of_each(blocks);
    for (Py_ssize_t i = 0; i < blocks; ++i) counts.push_back(each);
  } else if (!spec.count || !plain_integers(spec.count, counts) || std::ssize(counts) != blocks ||
             (spec.displacement &&
              (!plain_integers(spec.displacement, starts) || std::ssize(starts) != blocks))) {
    return {};
  }
  const std::int64_t room = spec.size / spec.extent;
  std::int64_t total = 0;
  const nb::object lengths = checked(PyList_New(blocks));
  for (Py_ssize_t i = 0; i < blocks; total += counts[i++]) {
    if (counts[i] < 0 || counts[i] > room - total || (!starts.empty() && starts[i] != total))
      return {};
    PyList_SET_ITEM(lengths.ptr(), i, nb::int_(counts[i] * spec.extent).release().ptr());
  }
  return nb::make_tuple(vector_of(spec.memory, byte_dtype, total * spec.extent, 0), lengths,
                        nb::tuple());
}

// In these two, `self` is the class of datatypes, and the function for buffers that need Python.
template <bool kWrites, bool kAsBytes>
PyObject* reader(PyObject* self, PyObject* given) {
  return to_python([&] {
    if (Spec spec; spec.parse(given, PyTuple_GET_ITEM(self, 0), kWrites)) {
      if (nb::object view = read(spec, kAsBytes)) return view;
    }
    return nb::handle(PyTuple_GET_ITEM(self, 1))(nb::handle(given), kWrites, kAsBytes);
  });
}

template <bool kVaries>
PyObject* block_reader(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return to_python([&] {
    if (Spec spec; count == 3 && spec.parse(args[0], PyTuple_GET_ITEM(self, 0), is_true(args[2]))) {
      if (nb::object blocks = read_blocks(spec, plain_integer(args[1]).value_or(0), kVaries))
        return blocks;
    }
    return checked(PyObject_Vectorcall(PyTuple_GET_ITEM(self, 1), args, count, nullptr));
  });
}

PyMethodDef readers[2][2] = {
    {{"read", reader<false, false>, METH_O}, {"read", reader<false, true>, METH_O}},
    {{"read", reader<true, false>, METH_O}, {"read", reader<true, true>, METH_O}}};
PyMethodDef block_readers[2] = {
    {"read", PyCFunction(reinterpret_cast<void*>(block_reader<false>)), METH_FASTCALL},
    {"read", PyCFunction(reinterpret_cast<void*>(block_reader<true>)), METH_FASTCALL}};

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  const nb::object memory = nb::steal(PyObject_CallMethod(self, "__buffer__", "i", flags));
  return memory ? PyObject_GetBuffer(memory.ptr(), view, flags) : -1;
}

PyType_Slot exporter_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_buffer)}, {}};
PyType_Spec exporter = {"coterie._native.buffers.Exporter", sizeof(PyObject), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, exporter_slots};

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
  module.def("block_reader", [](nb::type_object datatype, nb::callable rest, bool varies) {
    return checked(PyCFunction_New(&block_readers[varies], nb::make_tuple(datatype, rest).ptr()));
  });
  module.attr("Exporter") = checked(PyType_FromSpec(&exporter));
});

}  // namespace
}  // namespace coterie
