#include "python/operands.hpp"

#include <nanobind/stl/string.h>

#include "python/allocator.hpp"
#include "python/dtypes.hpp"
#include "python/hooks.hpp"

namespace coterie {
namespace {

constinit Hook converted_input("coterie._arrays.inputs", "converted_input");
constinit Hook converted_output("coterie._arrays.inputs", "converted_output");
constinit Hook wrap_in_python("coterie._arrays.inputs", "wrap");
constinit Hook first_of("coterie._arrays.inputs", "first_of");
constinit Hook moved_tensor("coterie._arrays.tensors", "owner");

static_assert(sizeof(npy_intp) == sizeof(std::int64_t));

// Whether each axis steps over all that the shorter ones reach, so that no two elements overlap.
bool is_nested(const Array& array) {
  SmallVector<std::array<std::int64_t, 2>, 4> axes;
  for (int axis = 0; axis < array.ndim(); ++axis) {
    if (array.shape[axis] > 1) axes.push_back({std::abs(array.strides[axis]), array.shape[axis]});
  }
  if (axes.size() > 1) std::ranges::sort(axes);
  std::int64_t reach = array.dtype->itemsize;
  for (const auto [step, length] : axes) {
    if (step < reach) return false;
    reach += step * (length - 1);
  }
  return true;
}

[[gnu::noinline]] void set_strides(Array& array, PyArrayObject* given) {
  array.strides.assign(
      {reinterpret_cast<std::int64_t*>(PyArray_STRIDES(given)), array.shape.size()});
  array.settle();
}

nb::object new_array(nb::handle dtype, std::span<const std::int64_t> shape,
                     const std::int64_t* strides = nullptr, std::byte* data = nullptr) {
  return checked(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()), shape.size(),
      reinterpret_cast<const npy_intp*>(shape.data()), reinterpret_cast<const npy_intp*>(strides),
      data, data ? NPY_ARRAY_WRITEABLE : 0, nullptr));
}

const DType& dtype_of_converted(nb::handle array, nb::handle name) {
  return DType::named(nb::cast<std::string>(name), PyArray_ITEMSIZE(as_array(array)));
}

}  // namespace

[[gnu::always_inline]] inline bool Operands::read_ndarray(PyObject* value, Array& array,
                                                          const DType* dtype) {
  PyArrayObject* const given = as_array(value);
  if (!dtype) {
    const KnownDType* const known = known_numpy(PyArray_DESCR(given));
    if (!known) return false;
    dtype = known->dtype;
  }
  last_dtype_ = reinterpret_cast<PyObject*>(PyArray_DESCR(given));
  const int ndim = PyArray_NDIM(given);
  array.data = data_of(value), array.dtype = dtype;
  array.shape.resize(ndim);
  std::size_t size = dtype->itemsize;
  for (int axis = 0; axis < ndim; ++axis) size *= array.shape[axis] = PyArray_DIM(given, axis);
  array.size = size;
  array.strides.clear();
  if (!PyArray_CHKFLAGS(given, NPY_ARRAY_CARRAY_RO)) [[unlikely]] {
    set_strides(array, given);
    has_strides = true;
  }
  keep(nb::borrow(value));
  return true;
}

// A scalar never changes, so it is read where it lies.
bool Operands::read_scalar(PyObject* value, Array& array) {
  static const bool flags[] = {false, true};
  const KnownDType* known;
  const void* data;
  nb::object owner = nb::borrow(value);
  array.origin = kPythonScalar;
  if (PyFloat_CheckExact(value)) {
    known = &known_numeric(Type::kFloat64),
    data = &reinterpret_cast<PyFloatObject*>(value)->ob_fval;
  } else if (PyBool_Check(value)) {
    known = &known_numeric(Type::kBool), data = &flags[value == Py_True];
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return false;
    owner = nb::bytes(&number, sizeof number);
    known = &known_numeric(Type::kInt64), data = PyBytes_AS_STRING(owner.ptr());
  } else if (PyArray_CheckAnyScalarExact(value) && PyArray_IsScalar(value, Generic)) {
    owner = checked(PyArray_FromScalar(value, nullptr));
    array.origin = kNumPyScalar;
    return read_ndarray(owner.ptr(), array);
  } else {
    return false;
  }
  array.data = static_cast<std::byte*>(const_cast<void*>(data));
  array.dtype = known->dtype, array.size = known->dtype->itemsize;
  last_dtype_ = known->numpy;
  keep(std::move(owner));
  return true;
}

bool Operands::read_tensor(PyObject* value, Array& array) {
  nb::object hold = describe_tensor(value, array, last_dtype_);
  if (!hold) return false;
  array.origin = kTorch;
  has_strides |= !array.is_dense();
  return keep(std::move(hold));
}

COTERIE_HOT bool Operands::read(PyObject* value, Array& array, Name name) {
  if (PyArray_CheckExact(value) && read_ndarray(value, array)) [[likely]]
    return true;
  return read_other(value, array, name);
}

bool Operands::read_other(PyObject* value, Array& array, Name name) {
  if (is_tensor(value) ? read_tensor(value, array) : read_scalar(value, array)) return true;
  if (!converts) return false;
  const nb::object converted = converted_input(nb::handle(value), name.str());
  const nb::object view = converted[0];
  array.origin = nb::cast<int>(converted[2]);
  return read_ndarray(view.ptr(), array, &dtype_of_converted(view, converted[1]));
}

COTERIE_HOT bool Operands::read_out(PyObject* value, Array& array, Target& target, Name name) {
  if (PyArray_CheckExact(value)) [[likely]] {
    PyArray_Descr* const dtype = PyArray_DESCR(as_array(value));
    // In a view, the gaps in a record are other fields.
    if (PyArray_ISWRITEABLE(as_array(value)) && read_ndarray(value, array) &&
        (array.is_dense() || is_nested(array)) &&
        (dtype->type_num != NPY_VOID || !known_numpy(dtype)->has_gaps)) [[likely]] {
      return target = {value, Target::kGiven}, true;
    }
  }
  return read_other_out(value, array, target, name);
}

bool Operands::read_other_out(PyObject* value, Array& array, Target& target, Name name) {
  if (is_tensor(value) && read_tensor(value, array) && (array.is_dense() || is_nested(array))) {
    target = {kept_[kept_.size() - 1], Target::kTensor};
    mark_written(value);
    return true;
  }
  if (!converts) return false;
  const nb::object converted = converted_output(nb::handle(value), name.str());
  const nb::object view = converted[0];
  target = {keep(converted[2]), Target::kConverted};
  return read_ndarray(view.ptr(), array, &dtype_of_converted(view, converted[1]));
}

void Operands::make_out(const Array& like, const Dims& shape, Array& array, Target& target) {
  array.dtype = like.dtype, array.origin = like.origin;
  array.shape = shape;
  array.size = like.dtype->itemsize;
  for (const std::int64_t length : shape) array.size *= length;
  std::optional<RecyclingResults> recycling;
  if (array.size >= kLeastRecycledResult) [[unlikely]]
    recycling.emplace();
  const bool is_same = PyDataType_ELSIZE(reinterpret_cast<PyArray_Descr*>(last_dtype_)) ==
                       npy_intp(like.dtype->itemsize);
  if (!is_same) throw std::logic_error("a result would not fit its dtype");
  target.object = keep(new_array(last_dtype_, shape)), target.way = Target::kMade;
  array.data = data_of(target.object);
}

void Operands::read_bytes(nb::object owner, Array& array) {
  array.dtype = &DType::of(Type::kUInt8);
  if (PyBytes_CheckExact(owner.ptr())) {
    array.data = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(owner.ptr()));
    array.size = PyBytes_GET_SIZE(owner.ptr());
  } else {
    const std::span<std::byte> bytes = bytes_of(owner);
    array.data = bytes.data(), array.size = bytes.size();
  }
  array.shape.push_back(array.size);
  keep(std::move(owner));
}

void Operands::hold() noexcept try {
  if (std::exchange(is_held_, true)) return;
  for (std::size_t i = 0, count = kept_.size(); i < count; ++i) {
    if (PyArray_Check(kept_[i])) keep(hold_memory(kept_[i]));
  }
} catch (const std::exception&) {
  // The call has begun, and is right as long as the program leaves its arrays alone.
}

[[gnu::noinline]] static nb::object other_result_in(const Target& target, const Array& array) {
  const nb::handle object = target.object;
  switch (target.way) {
    case Target::kMade:
      if (target.stays_bool && *reinterpret_cast<std::uint64_t*>(array.data) <= 1) {
        const nb::object flag = nb::bool_(*reinterpret_cast<std::uint64_t*>(array.data) == 1);
        return array.origin == kPythonScalar
                   ? flag
                   : nb::handle(reinterpret_cast<PyObject*>(&PyBoolArrType_Type))(flag);
      }
      return wrap(nb::borrow(object), *array.dtype, array.origin);
    case Target::kTensor: {
      const TensorHold& hold = TensorHold::of(object);
      if (!hold.has_moved()) [[likely]]
        return nb::borrow(hold.tensor);
      nb::object view = new_array(known_torch(hold.dtype).numpy, array.shape,
                                  array.is_dense() ? nullptr : array.strides.data(), array.data);
      PyArray_SetBaseObject(as_array(view), object.inc_ref().ptr());
      return moved_tensor(view);
    }
    case Target::kConverted: {
      Untraced untraced;
      untraced.begin();
      return object();
    }
    default:
      return nb::none();
  }
}

COTERIE_HOT nb::object result_in(const Target& target, const Array& array) {
  return target.way == Target::kGiven ? nb::borrow(target.object) : other_result_in(target, array);
}

nb::object start_of(const Target& target, const Array& array, std::int64_t length, int axis) {
  if (length == array.shape[axis]) return result_in(target, array);
  if (target.way == Target::kConverted) {
    Untraced untraced;
    untraced.begin();
    return nb::handle(target.object)(length, axis);
  }
  const nb::object whole = result_in(target, array);
  if (target.way == Target::kGiven && axis == 0)
    return checked(PySequence_GetSlice(whole.ptr(), 0, length));
  return first_of(whole, length, axis);
}

nb::object owner_of(os::Memory memory) {
  nb::object owner = checked(PyCapsule_New(memory.get(), nullptr, [](PyObject* capsule) {
    os::Free()(PyCapsule_GetPointer(capsule, nullptr));
  }));
  return memory.release(), owner;
}

nb::object array_in(nb::handle owner, std::byte* data, nb::handle dtype,
                    std::span<const std::int64_t> shape) {
  nb::object array = new_array(dtype, shape, nullptr, data);
  PyArray_SetBaseObject(as_array(array), owner.inc_ref().ptr());
  return array;
}

nb::object bytes_in(nb::handle owner, std::byte* data, std::size_t size) {
  const std::int64_t length = size;
  return array_in(owner, data, known_numeric(Type::kUInt8).numpy, {&length, 1});
}

nb::object wrap(nb::object array, const DType& dtype, std::uint8_t origin) {
  PyArrayObject* const made = as_array(array);
  const bool is_scalar = origin == kNumPyScalar || origin == kPythonScalar;
  if (origin == kNumPy || (is_scalar && PyArray_NDIM(made) > 0)) [[likely]]
    return array;
  if (dtype.is_numeric() && !dtype.is(Type::kBFloat16)) {
    if (origin == kPythonScalar) return checked(PyArray_GETITEM(made, PyArray_BYTES(made)));
    if (origin == kNumPyScalar) return checked(PyArray_ToScalar(PyArray_DATA(made), made));
    if (origin == kTorch && torch.from_numpy && size_of(array) > 0) {
      return checked(PyObject_CallOneArg(torch.from_numpy, array.ptr()));
    }
  }
  return wrap_in_python(array, dtype.name, origin);
}

nb::object unpack(std::string_view described, nb::handle owner, std::byte* data, std::size_t size,
                  std::optional<std::uint8_t> wanted) {
  const descriptor::Fields fields(described);
  const std::uint8_t origin = wanted.value_or(fields.origin);
  const bool is_ours =
      fields.origin <= kTorch && (origin < kTorch || (origin == kTorch && torch.from_numpy));
  if (fields.mark != descriptor::kDense || fields.size != size || !is_ours) return {};
  const DType* dtype = fields.numeric;
  if (!dtype || dtype->is(Type::kBFloat16)) {
    const KnownDType* const known = origin == kTorch ? nullptr : known_by_name(fields.name);
    if (!known || known->dtype->itemsize != fields.itemsize) return {};
    dtype = known->dtype;
  }
  return wrap(array_in(owner, data, numpy_dtype(*dtype), fields.shape), *dtype, origin);
}

}  // namespace coterie
