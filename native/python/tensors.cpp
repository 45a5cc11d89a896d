#include "python/tensors.hpp"

#include "python/cache.hpp"
#include "python/method.hpp"
#include "python/submodules.hpp"

namespace coterie {

// The layouts of DLPack 1's DLTensor and DLPackExchangeAPI.
struct Description {
  void* data;
  std::int32_t device_type, device;
  std::int32_t axes;
  std::uint8_t code, bits;
  std::uint16_t channels;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct ExchangeApi {
  std::uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* tensor, Description* description);  // may be null
};

// The layouts of c10d::AllreduceOptions in torch 2.13, and of the pybind11 object that holds one.
// They are no promise of torch's, so Python tries them before it relies on them.
struct AllreduceOptions {
  const void* unused[2];
  std::uint8_t op;
  const void* factor;
  std::int64_t milliseconds;  // -1 for none
  std::uint8_t async;
};

struct BoundOptions {
  PyObject ob_base;
  const AllreduceOptions* value;  // null until it is initialised
};

Torch torch;

namespace {

constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kFloat = 2, kComplex = 5;

PyObject *dtype_name, *requires_grad_name, *is_neg_name, *is_conj_name;
PyObject *compiler_name, *set_eval_frame;

nb::object ask(PyObject* tensor, PyObject* method) {
  return checked(PyObject_CallMethodNoArgs(tensor, method));
}

bool is_true(const nb::object& answer) { return answer.ptr() != Py_False; }

bool is_in_graph(PyObject* tensor) {
  return is_true(checked(PyObject_GetAttr(tensor, requires_grad_name))) &&
         is_true(checked(PyObject_CallNoArgs(torch.is_grad_enabled)));
}

// The description leaves these out.
bool has_lazy_sign(PyObject* tensor, const Description& description) {
  return is_true(ask(tensor, is_neg_name)) ||
         (description.code == kComplex && is_true(ask(tensor, is_conj_name)));
}

std::byte* address_in(const Description& description) {
  return static_cast<std::byte*>(description.data) + description.byte_offset;
}

// A storage may have been freed or shortened under its tensor.
bool covers(const StorageImpl* storage, std::size_t offset, std::size_t size) {
  if (!storage || !storage->data) return false;
  const auto length = static_cast<std::size_t>(storage->size);
  return offset <= length && size <= length - offset;
}

// Each of torch's dtypes is one object for ever. DLPack has one name for several of them, but not
// for the floats, so those are asked for only once.
PyObject* dtype_of(PyObject* tensor, const Description& description) {
  const auto ask_tensor = [&] { return checked(PyObject_GetAttr(tensor, dtype_name)).ptr(); };
  if (description.code != kFloat || description.channels != 1) return ask_tensor();
  static PyObject* floats[256];  // by bits
  PyObject*& known = floats[description.bits];
  return known ? known : known = ask_tensor();
}

nb::object read_blocking_op(nb::handle options) {
  const AllreduceOptions* const value = reinterpret_cast<BoundOptions*>(options.ptr())->value;
  if (!value || value->async || value->milliseconds != -1) return nb::none();
  return nb::int_(int{value->op});
}

void bind(nb::module_& module) {
  dtype_name = PyUnicode_InternFromString("dtype");
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  is_conj_name = PyUnicode_InternFromString("is_conj");
  compiler_name = PyUnicode_InternFromString("torch._dynamo.eval_frame");

  TensorHold::bind(module);
  module.def("ignore_autograd", [](nb::object method) {
    if (Py_TYPE(method.ptr()) != method_type) throw nb::type_error("not a native method");
    reinterpret_cast<Method*>(method.ptr())->ignores_autograd = true;
    return method;
  });
  module.def("read_blocking_op", read_blocking_op);
  // The type's slot stays as it is, and that is what the interpreter uses.
  module.def("explain_binding", [](nb::callable function) {
    nb::handle(method_type->tp_dict)["__get__"] = function;
    PyType_Modified(method_type);
  });

  module.def("introduce", [](nb::type_object tensor, nb::type_object parameter, nb::handle capsule,
                             nb::callable is_grad_enabled, nb::callable increment_version,
                             nb::callable owner, nb::type_object wrapper) {
    constexpr const char* kName = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (api->major != 1 || !api->describe) return;
    const auto type = [](nb::object& each) {
      return reinterpret_cast<PyTypeObject*>(each.release().ptr());
    };
    torch = {type(tensor),
             type(parameter),
             api,
             is_grad_enabled.release().ptr(),
             increment_version.release().ptr(),
             owner.release().ptr(),
             type(wrapper)};
  });
}

const Submodule submodule("tensors", bind);

}  // namespace

std::optional<std::byte*> address_of(PyObject* tensor) {
  Description description;
  if (!is_tensor(tensor)) return std::nullopt;
  if (torch.exchange->describe(tensor, &description) != 0) return PyErr_Clear(), std::nullopt;
  return address_in(description);
}

nb::object owner_of(nb::handle view) {
  const TensorHold& hold = TensorHold::of(PyArray_BASE(as_array(view)));
  if (!hold.has_moved()) [[likely]]
    return nb::borrow(hold.tensor);
  Untraced untraced;
  untraced.begin();
  return nb::handle(torch.owner)(view);
}

void Untraced::begin() {
  if (callback_) return;
  if (!set_eval_frame) {
    PyObject* const compiler = PyDict_GetItem(PyImport_GetModuleDict(), compiler_name);
    if (!compiler) return;
    set_eval_frame = PyObject_GetAttrString(compiler, "set_eval_frame");
    if (!set_eval_frame) return PyErr_Clear();  // it is still being imported
  }
  callback_ = checked(PyObject_CallOneArg(set_eval_frame, Py_None)).release().ptr();
}

void Untraced::end() {
  const nb::error_scope keep;
  Py_XDECREF(PyObject_CallOneArg(set_eval_frame, callback_));
  Py_DECREF(callback_);
}

bool Tensor::read(PyObject* tensor, bool heeds_autograd, Fingerprint& key) {
  Description description;
  if (torch.exchange->describe(tensor, &description) != 0) return PyErr_Clear(), false;
  const std::size_t itemsize = description.bits * description.channels / 8;
  if (description.device_type != kCpu || description.axes > kMostAxes || !itemsize) return false;

  // The description is good only until torch runs again.
  npy_intp count = 1;
  for (int axis = (axes_ = description.axes) - 1; axis >= 0; --axis) {
    shape_[axis] = description.shape[axis];
    if (shape_[axis] > 1 && description.strides && description.strides[axis] != count) return false;
    count *= shape_[axis];
  }
  data_ = address_in(description);
  size_ = count * itemsize;
  if (count == 0 || !data_ || reinterpret_cast<std::uintptr_t>(data_) % itemsize != 0) return false;
  if (has_lazy_sign(tensor, description) || (heeds_autograd && is_in_graph(tensor))) return false;
  const StorageImpl* const storage = inside(storage_ = storage_of(tensor));
  if (!storage || !covers(storage, offset_ = data_ - storage->data, size_)) return false;

  key.add_tensor(dtype_ = dtype_of(tensor, description), std::span(shape_, axes_));
  object_ = tensor;
  return true;
}

bool Tensor::is_all_of(nb::handle array) const {
  return PyArray_Check(array.ptr()) && PyArray_DATA(as_array(array)) == data_ &&
         PyArray_NBYTES(as_array(array)) == size_;
}

nb::object Tensor::view(nb::handle dtype) const {
  nb::object hold = TensorHold::make(object_, storage_, dtype_, offset_);
  if (!covers(inside(storage_), offset_, size_)) {
    throw std::runtime_error("another thread freed a tensor's memory while it was being passed");
  }
  nb::object array = checked(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()), axes_, shape_,
      nullptr, TensorHold::of(hold).address, NPY_ARRAY_WRITEABLE, nullptr));
  PyArray_SetBaseObject(as_array(array), hold.release().ptr());
  return array;
}

void Tensor::mark_written() const {
  checked(PyObject_CallOneArg(torch.increment_version, checked(PyTuple_Pack(1, object_)).ptr()));
}

}  // namespace coterie
