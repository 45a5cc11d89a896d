// Plain torch tensors, read without running Python code or linking against torch.
#pragma once

#include <span>

#include "python/holds.hpp"

namespace coterie {

class Fingerprint;

// What coterie/_arrays/tensors.py has said about torch. All null until it has seen a tensor.
struct Torch {
  PyTypeObject *tensor, *parameter;
  const struct ExchangeApi* exchange;
  PyObject *is_grad_enabled, *increment_version;
  // The two kinds of `finish` that hold nothing of one call's own, and so can be remembered.
  PyObject* owner;
  PyTypeObject* wrapper;
};
extern Torch torch;

// A subclass may mean anything by its memory.
inline bool is_tensor(PyObject* object) {
  return Py_TYPE(object) == torch.tensor || Py_TYPE(object) == torch.parameter;
}

// Where a tensor's first element is, unless only Python can tell.
std::optional<std::byte*> address_of(PyObject* tensor);

// The result of a call that wrote to a tensor's view: see `owner` in coterie/_arrays/tensors.py.
nb::object owner_of(nb::handle view);

// From `begin` to its end, torch.compile leaves this thread's Python code alone. It would otherwise
// take the functions that prepare and finish a call for the user's, and rewrite their NumPy as
// torch.
class Untraced {
 public:
  void begin();
  ~Untraced() {
    if (callback_) [[unlikely]]
      end();
  }

 private:
  void end();

  PyObject* callback_ = nullptr;
};

// A tensor argument.
class Tensor {
 public:
  // Adds the dtype and shape to `key`. Returns false for a tensor that only Python can judge.
  bool read(PyObject* tensor, bool heeds_autograd, Fingerprint& key);
  bool is_read() const { return object_; }

  // The rest is for one that was read.
  bool is_all_of(nb::handle array) const;
  // An array over its memory, whose base is a TensorHold.
  nb::object view(nb::handle dtype) const;
  // Autograd then refuses a backward pass that needs the old values.
  void mark_written() const;

 private:
  static constexpr int kMostAxes = 8;

  PyObject* object_ = nullptr;
  nb::object storage_;
  PyObject* dtype_;
  std::byte* data_;
  std::size_t offset_;  // in the storage
  npy_intp size_;
  int axes_;
  npy_intp shape_[kMostAxes];
};

}  // namespace coterie
