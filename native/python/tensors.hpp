// Plain torch tensors, read without running Python code or linking against torch.
#pragma once

#include <span>

#include "communicator/array.hpp"
#include "python/holds.hpp"

namespace coterie {

// What coterie/_arrays/tensors.py has said about torch. All null until it has seen a tensor.
struct Torch {
  PyTypeObject *tensor, *parameter;
  const struct ExchangeApi* exchange;
  PyObject *is_grad_enabled, *increment_version, *from_numpy;
};
extern Torch torch;

// A subclass may mean anything by its memory.
inline bool is_tensor(PyObject* object) {
  return Py_TYPE(object) == torch.tensor || Py_TYPE(object) == torch.parameter;
}

// Where a tensor's first element is, unless only Python can tell.
std::optional<std::byte*> address_of(PyObject* tensor);

// Fills in `array`, and `dtype` with NumPy's for it, and returns the TensorHold of its memory. That
// is null for a tensor that only Python can judge.
nb::object describe_tensor(PyObject* tensor, Array& array, PyObject*& dtype);
// Autograd then refuses a backward pass that needs the old values.
void mark_written(PyObject* tensor);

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

}  // namespace coterie
