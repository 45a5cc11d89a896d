#include "python/dtypes.hpp"

#include <nanobind/stl/string.h>

#include <unordered_map>

#include "python/hooks.hpp"

namespace coterie {
namespace {

constinit Hook describe_numpy("coterie._arrays.dtypes", "describe");
constinit Hook describe_torch("coterie._arrays.tensors", "describe_dtype");
constinit Hook named("coterie._arrays.dtypes", "named");

// By Type. NumPy has no bfloat16.
constexpr int kNumbers[] = {NPY_BOOL,   NPY_INT8,    NPY_INT16,   NPY_INT32,     NPY_INT64,
                            NPY_UINT8,  NPY_UINT16,  NPY_UINT32,  NPY_UINT64,    NPY_FLOAT16,
                            NPY_UINT16, NPY_FLOAT32, NPY_FLOAT64, NPY_COMPLEX64, NPY_COMPLEX128};

// All of these last for ever, as the core's dtypes do.
KnownDType numeric[DType::kNumeric];
const KnownDType* by_number[NPY_NTYPES_LEGACY];
PyObject* by_numpy;  // a dict of addresses
auto* const by_torch = new std::unordered_map<PyObject*, KnownDType>;
auto* const by_dtype = new std::unordered_map<const DType*, const KnownDType*>;

[[gnu::noinline]] const KnownDType* look_up(PyArray_Descr* descr) {
  const nb::handle dtype(reinterpret_cast<PyObject*>(descr));
  if (!by_numpy) by_numpy = checked(PyDict_New()).release().ptr();
  if (PyObject* const found = PyDict_GetItemWithError(by_numpy, dtype.ptr())) {
    return static_cast<const KnownDType*>(PyLong_AsVoidPtr(found));
  }
  if (PyErr_Occurred()) throw nb::python_error();
  // It gives a copy, since the names of a record's fields can be changed.
  const nb::object description = describe_numpy(dtype);
  const nb::object own = description[2];
  const auto* const known =
      new KnownDType{&DType::named(nb::cast<std::string>(description[0]), PyDataType_ELSIZE(descr)),
                     own.inc_ref().ptr(), nb::cast<bool>(description[1])};
  nb::handle{by_numpy}[own] = checked(PyLong_FromVoidPtr(const_cast<KnownDType*>(known)));
  by_dtype->emplace(known->dtype, known);
  if (descr->type_num <= NPY_CLONGDOUBLE || descr->type_num == NPY_HALF)
    by_number[descr->type_num] = known;
  return known;
}

}  // namespace

const KnownDType& known_numeric(Type type) {
  KnownDType& known = numeric[static_cast<int>(type)];
  if (!known.dtype) [[unlikely]] {
    known = {&DType::of(type),
             reinterpret_cast<PyObject*>(PyArray_DescrFromType(kNumbers[static_cast<int>(type)]))};
  }
  return known;
}

COTERIE_HOT const KnownDType* known_numpy(PyArray_Descr* dtype) {
  if (!PyArray_ISNBO(dtype->byteorder)) return nullptr;
  const unsigned number = dtype->type_num;
  if (number < std::size(by_number) && by_number[number]) [[likely]]
    return by_number[number];
  return look_up(dtype);
}

const KnownDType& known_torch(PyObject* dtype) {
  if (const auto found = by_torch->find(dtype); found != by_torch->end()) return found->second;
  const nb::object description = describe_torch(nb::handle(dtype));
  nb::object stand_in = description[1];
  const std::size_t itemsize = PyDataType_ELSIZE(reinterpret_cast<PyArray_Descr*>(stand_in.ptr()));
  const DType& own = DType::named(nb::cast<std::string>(description[0]), itemsize);
  return (*by_torch)[dtype] = {&own, stand_in.release().ptr()};
}

PyObject* numpy_dtype(const DType& dtype) {
  if (dtype.is_numeric() && !dtype.is(Type::kBFloat16)) return known_numeric(dtype.type()).numpy;
  const auto found = by_dtype->find(&dtype);
  return found == by_dtype->end() ? nullptr : found->second->numpy;
}

const KnownDType* known_by_name(std::string_view name) {
  if (const auto found = by_dtype->find(DType::find(name)); found != by_dtype->end())
    return found->second;
  const nb::object dtype = named(nb::str(name.data(), name.size()));
  return known_numpy(reinterpret_cast<PyArray_Descr*>(dtype.ptr()));
}

}  // namespace coterie
