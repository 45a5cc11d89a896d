// Keeping memory valid while the core uses it. A reference to an array or a tensor is not enough,
// since the program can give that same object other memory.
#pragma once

#include "os/holds.hpp"
#include "python/interpreter.hpp"

namespace coterie {

// The start of torch 2.13's c10::StorageImpl.
struct StorageImpl {
  const void* unused[2];
  std::byte* data;
  os::Deleter deleter;
  void* context;
  std::uint64_t device;
  std::int64_t size;
};

// A tensor's UntypedStorage.
nb::object storage_of(nb::handle tensor);
// What lies behind one, or null if this torch's layout is another.
StorageImpl* inside(nb::handle storage);

// A Python object that keeps the memory which a tensor had when it was made.
struct TensorHold {
  PyObject ob_base;
  PyObject *tensor, *storage, *dtype;
  std::byte *start, *address;  // of the storage, and of the tensor's first element
  os::Hold memory;

  static PyTypeObject* type;
  // `offset` is the number of bytes from the storage's start to the tensor's first element.
  static nb::object make(nb::handle tensor, nb::object storage, nb::handle dtype,
                         std::size_t offset);
  static nb::object make(nb::handle tensor);
  static TensorHold& of(nb::handle hold) { return *reinterpret_cast<TensorHold*>(hold.ptr()); }
  static void bind(nb::module_& module);

  bool has_moved() const;
};

// While the result lives, the memory under an array is not freed: its owner refuses to be resized
// or closed, or is a tensor and leaves that memory behind. It may be None. A list of arrays will
// do.
nb::object hold_memory(nb::handle array);

}  // namespace coterie
