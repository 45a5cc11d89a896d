#include "python/tensors.hpp"

#include "python/dtypes.hpp"
#include "python/submodules.hpp"

namespace coterie {

// The layouts of DLPack 1's DLTensor and DLPackExchangeAPI.
struct Description {
  void* data;
  std::int32_t device_type, device;
  std::int32_t axes;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct ExchangeApi {
  std::uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* tensor, Description* description);  // may be null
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
  if (description.code != kFloat || description.lanes != 1) return ask_tensor();
  static PyObject* floats[256];  // by bits
  PyObject*& known = floats[description.bits];
  return known ? known : known = ask_tensor();
}

void bind(nb::module_& module) {
  dtype_name = PyUnicode_InternFromString("dtype");
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  is_conj_name = PyUnicode_InternFromString("is_conj");
  compiler_name = PyUnicode_InternFromString("torch._dynamo.eval_frame");

  TensorHold::bind(module);

  module.def("introduce", [](nb::type_object tensor, nb::type_object parameter, nb::handle capsule,
                             nb::callable is_grad_enabled, nb::callable increment_version,
                             nb::callable from_numpy) {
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
             from_numpy.release().ptr()};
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

nb::object describe_tensor(PyObject* tensor, Array& array, PyObject*& dtype) {
  Description description;
  if (torch.exchange->describe(tensor, &description) != 0) return PyErr_Clear(), nb::object();
  const std::int64_t itemsize = description.bits * description.lanes / 8;
  if (description.device_type != kCpu || !itemsize) return {};

  // The description is good only until torch runs again.
  std::byte* const data = address_in(description);
  array.shape.assign({description.shape, std::size_t(description.axes)});
  array.strides.resize(description.axes);
  std::int64_t count = 1, reach = itemsize;
  for (int axis = description.axes - 1; axis >= 0; count *= array.shape[axis--]) {
    array.strides[axis] = (description.strides ? description.strides[axis] : count) * itemsize;
    if (array.strides[axis] < 0) return {};
    reach += array.strides[axis] * (array.shape[axis] - 1);
  }
  if (count == 0 || !data) return {};
  if (has_lazy_sign(tensor, description) || is_in_graph(tensor)) return {};
  PyObject* const torch_dtype = dtype_of(tensor, description);
  const KnownDType& known = known_torch(torch_dtype);
  nb::object storage = storage_of(tensor);
  const StorageImpl* const memory = inside(storage);
  if (!memory || std::int64_t(known.dtype->itemsize) != itemsize) return {};
  const std::size_t offset = data - memory->data;
  if (!covers(memory, offset, reach)) return {};

  nb::object hold = TensorHold::make(tensor, std::move(storage), torch_dtype, offset);
  if (!covers(memory, offset, reach)) {
    throw std::runtime_error("another thread freed a tensor's memory while it was being passed");
  }
  array.data = TensorHold::of(hold).address, array.dtype = known.dtype, dtype = known.numpy;
  return array.settle(), hold;
}

void mark_written(PyObject* tensor) {
  checked(PyObject_CallOneArg(torch.increment_version, checked(PyTuple_Pack(1, tensor)).ptr()));
}

}  // namespace coterie
