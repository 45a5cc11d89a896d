#include "python/holds.hpp"

#include <dlfcn.h>
#include <structmember.h>

#include <atomic>

#include "python/tensors.hpp"

namespace coterie {

PyTypeObject* TensorHold::type;

namespace {

struct BoundStorage {
  PyObject ob_base;
  StorageImpl* impl;
};

PyObject *untyped_storage_name, *data_ptr_name;

std::byte* ask_address(nb::handle object) {
  const nb::object number = checked(PyObject_CallMethodNoArgs(object.ptr(), data_ptr_name));
  return reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(number));
}

// The layout is no promise of torch's, so it is compared with what torch says of one storage.
bool has_known_layout(nb::handle storage) {
  const StorageImpl* const impl = reinterpret_cast<BoundStorage*>(storage.ptr())->impl;
  std::uintptr_t expected;
  if (!nb::try_cast(nb::getattr(storage, "_cdata", nb::none()), expected)) return false;
  if (reinterpret_cast<std::uintptr_t>(impl) != expected) return false;
  const std::byte* const data = ask_address(storage);
  const auto size = nb::cast<std::int64_t>(storage.attr("nbytes")());
  Dl_info library;
  return impl->data == data && impl->size == size &&
         dladdr(reinterpret_cast<void*>(impl->deleter), &library) != 0;
}

// torch knows a shared storage by its deleter, and neither shares it again nor resizes it.
bool is_shared(nb::handle storage, const StorageImpl& impl) {
  static std::vector<std::pair<os::Deleter, bool>> known;
  for (;;) {
    const os::Deleter deleter = impl.deleter;
    for (const auto& [each, answer] : known) {
      if (each == deleter) return answer;
    }
    const bool answer = nb::cast<bool>(storage.attr("is_shared")());
    if (deleter == impl.deleter) known.emplace_back(deleter, answer);  // Other threads have run.
  }
}

// A thread without the GIL may be giving the storage other memory, and another deleter.
void swap_deleter(void* owner, void* context, os::Deleter expected, os::Deleter desired) {
  auto& impl = *static_cast<StorageImpl*>(owner);
  if (impl.context == context)
    std::atomic_ref(impl.deleter).compare_exchange_strong(expected, desired);
}

void deallocate(PyObject* object) {
  TensorHold& hold = TensorHold::of(object);
  hold.memory.release();
  Py_DECREF(hold.dtype), Py_DECREF(hold.storage), Py_DECREF(hold.tensor);
  PyObject_Free(object);
  Py_DECREF(TensorHold::type);
}

PyMemberDef members[] = {
    {"tensor", T_OBJECT, offsetof(TensorHold, tensor), READONLY},
    {"storage", T_OBJECT, offsetof(TensorHold, storage), READONLY},
    {"dtype", T_OBJECT, offsetof(TensorHold, dtype), READONLY},
    {"start", T_ULONG, offsetof(TensorHold, start), READONLY},
    {"address", T_ULONG, offsetof(TensorHold, address), READONLY},
    {},
};
PyMethodDef methods[] = {
    {"has_moved",
     [](PyObject* self, PyObject*) -> PyObject* {
       try {
         return PyBool_FromLong(TensorHold::of(self).has_moved());
       } catch (nb::python_error& error) {
         return error.restore(), nullptr;
       }
     },
     METH_NOARGS},
    {},
};
PyType_Slot slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    {},
};
PyType_Spec spec = {
    "coterie._native.tensors.TensorHold", sizeof(TensorHold), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

}  // namespace

nb::object storage_of(nb::handle tensor) {
  return checked(PyObject_CallMethodNoArgs(tensor.ptr(), untyped_storage_name));
}

StorageImpl* inside(nb::handle storage) {
  static std::optional<bool> is_known;
  if (!is_known) [[unlikely]]
    is_known = has_known_layout(storage);
  return *is_known ? reinterpret_cast<BoundStorage*>(storage.ptr())->impl : nullptr;
}

nb::object TensorHold::make(nb::handle tensor, nb::object storage, nb::handle dtype,
                            std::size_t offset) {
  StorageImpl* const impl = inside(storage);
  nb::object object = checked(type->tp_alloc(type, 0));
  TensorHold& hold = of(object);
  hold.tensor = tensor.inc_ref().ptr();
  hold.storage = storage.release().ptr();
  hold.dtype = dtype.inc_ref().ptr();
  if (impl && !is_shared(hold.storage, *impl)) {
    hold.memory.take(impl, impl->context, impl->deleter, swap_deleter);
  }
  // Last, since another thread may have moved the memory during any call of torch's.
  hold.start = impl ? impl->data : ask_address(hold.storage);
  hold.address = hold.start + offset;
  return object;
}

nb::object TensorHold::make(nb::handle tensor) {
  nb::object storage = storage_of(tensor);
  ask_address(storage);  // a copy-on-write storage now gets memory of its own
  const nb::object dtype = tensor.attr("dtype");
  const nb::object offset = tensor.attr("storage_offset")() * dtype.attr("itemsize");
  return make(tensor, std::move(storage), dtype, nb::cast<std::size_t>(offset));
}

// The old memory is held, so no new memory has its address.
bool TensorHold::has_moved() const {
  if (const std::optional<std::byte*> now = address_of(tensor)) return *now != address;
  return ask_address(tensor) != address;
}

void TensorHold::bind(nb::module_& module) {
  untyped_storage_name = PyUnicode_InternFromString("untyped_storage");
  data_ptr_name = PyUnicode_InternFromString("data_ptr");
  const nb::object made = module.attr("TensorHold") = checked(PyType_FromSpec(&spec));
  type = reinterpret_cast<PyTypeObject*>(made.inc_ref().ptr());
  module.def("hold_tensor", [](nb::handle tensor) { return make(tensor); });
  module.def("hold_memory", hold_memory);
}

nb::object hold_memory(nb::handle array) {
  if (PyList_Check(array.ptr())) {
    nb::list holds;
    for (nb::handle each : array) holds.append(hold_memory(each));
    return holds;
  }
  PyObject* owner = array.ptr();
  for (; PyArray_Check(owner); owner = PyArray_BASE(as_array(owner))) {
    // NumPy won't resize an array that has a weak reference, even with refcheck=False.
    if (!PyArray_BASE(as_array(owner))) return checked(PyWeakref_NewRef(owner, nullptr));
  }
  if (Py_TYPE(owner) == TensorHold::type) return nb::borrow(owner);
  if (PyCapsule_CheckExact(owner) || PyBytes_Check(owner)) return nb::none();
  // An array need not have an export of the buffer that it lies in. np.memmap has none.
  if (PyObject_CheckBuffer(owner)) {
    nb::object view = checked(PyMemoryView_FromObject(owner));
    PyObject* const exporter = PyMemoryView_GET_BUFFER(view.ptr())->obj;
    return exporter && PyArray_Check(exporter) ? hold_memory(exporter) : view;
  }
  return PyObject_HasAttr(owner, untyped_storage_name) ? TensorHold::make(owner) : nb::none();
}

}  // namespace coterie
