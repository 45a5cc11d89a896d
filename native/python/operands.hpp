// Python's values as the core's arrays, and back. coterie/_arrays has those that need Python.
#pragma once

#include "communicator/array.hpp"
#include "python/arrays.hpp"

namespace coterie {

class Planner;

// An array's origin, as Kind in coterie/_arrays/inputs.py.
enum ValueKind : std::uint8_t { kNumPy, kSwapped, kNumPyScalar, kPythonScalar, kTorch };

// An argument's name, for an error. It is made only then.
struct Name {
  const char* format;
  Py_ssize_t index = 0;

  nb::object str() const { return checked(PyUnicode_FromFormat(format, index)); }
};

// An `out`, or the array that a call has made for its result.
struct Target {
  enum Way : std::uint8_t { kNone, kGiven, kMade, kTensor, kConverted };

  PyObject* object = nullptr;  // the array, a tensor's hold, or a function that gives the result
  Way way = kNone;
  bool stays_bool = false;  // a flag was reduced as a number
};

// The objects that a call needs alive.
class Operands {
 public:
  Operands() {}
  Operands(const Operands&) = delete;
  ~Operands() { clear(); }

  // These return false for a value that needs Python, unless it `converts`.
  bool read(PyObject* value, Array& array, Name name);
  bool read_out(PyObject* value, Array& array, Target& target, Name name);
  // Makes an `out` of the same kind as the array that was read last.
  void make_out(const Array& like, const Dims& shape, Array& array, Target& target);
  // Bytes that `owner` keeps as they are.
  void read_bytes(nb::object owner, Array& array);
  // NumPy's dtype for the array that was read last.
  nb::handle last_dtype() const { return last_dtype_; }

  PyObject* keep(nb::object object) {
    kept_.push_back(object.ptr());
    return object.release().ptr();
  }
  // Keeps the arrays from being resized or closed. A call that never lets other Python code run
  // is spared the cost.
  void hold() noexcept;
  void clear() {
    while (!kept_.empty()) {
      PyObject* const last = kept_[kept_.size() - 1];
      kept_.resize(kept_.size() - 1);
      Py_DECREF(last);
    }
  }
  void swap(Operands& other) { std::swap(kept_, other.kept_); }

  bool converts = false;
  bool has_strides = false;

 private:
  bool read_ndarray(PyObject* value, Array& array, const DType* dtype = nullptr);
  [[gnu::noinline]] bool read_other(PyObject* value, Array& array, Name name);
  [[gnu::noinline]] bool read_other_out(PyObject* value, Array& array, Target& target, Name name);
  bool read_scalar(PyObject* value, Array& array);
  bool read_tensor(PyObject* value, Array& array);

  SmallVector<PyObject*, 8> kept_;
  PyObject* last_dtype_ = nullptr;
  bool is_held_ = false;
};

// What a call returns for a target whose array is filled.
nb::object result_in(const Target& target, const Array& array);
// The same, if only the first `length` along `axis` is.
nb::object start_of(const Target& target, const Array& array, std::int64_t length, int axis);

// Takes over memory that a call has allocated.
nb::object owner_of(os::Memory memory);
// An array over some of what `owner` keeps.
nb::object array_in(nb::handle owner, std::byte* data, nb::handle dtype,
                    std::span<const std::int64_t> shape);
nb::object bytes_in(nb::handle owner, std::byte* data, std::size_t size);
// A new array as the kind of value that `origin` stands for.
nb::object wrap(nb::object array, const DType& dtype, std::uint8_t origin);
// The value that a descriptor describes, as `origin` or else as its sender had it. Null if that
// needs Python.
nb::object unpack(std::string_view descriptor, nb::handle owner, std::byte* data, std::size_t size,
                  std::optional<std::uint8_t> origin);

// An object as bytes, and back. coterie/_arrays/pickles.py has the format.
nb::object pickle(nb::handle value, Name name, const Planner& planner);
nb::object unpickle(nb::handle owner, std::byte* data, std::size_t size, const Planner& planner);

}  // namespace coterie
