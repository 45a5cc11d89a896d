// Window.put, get, accumulate, fetch_add and compare_swap, for blocking calls with ordinary
// arguments. Anything else, and every bad argument, is left to the method's Python function.
#include <cfloat>
#include <cmath>

#include "python/method.hpp"
#include "python/operands.hpp"
#include "python/rma.hpp"
#include "python/signals.hpp"
#include "python/tensors.hpp"
#include "python/tracers.hpp"

namespace coterie::rma {
namespace {

constexpr Slot kExpected = kCounts;
constexpr std::pair<const char*, Slot> kParameters[] = {{"value", kInput},
                                                        {"new", kInput},
                                                        {"expected", kExpected},
                                                        {"rank", kPeer},
                                                        {"offset", kNumber}};
constexpr Verb kVerbs[] = {Verb::kWrite, Verb::kRead, Verb::kAccumulate, Verb::kFetchAdd,
                           Verb::kCompareSwap};  // from Kind::kPut on

PyObject *native_name, *group_name;

// Whether `value` is a Python number that surely fits `dtype`: an int exactly, and a float with no
// overflow.
bool is_convertible(PyObject* value, PyArray_Descr* dtype) {
  if (PyBool_Check(value)) return true;
  const char kind = dtype->kind;
  const int bits = 8 * PyDataType_ELSIZE(dtype) / (kind == 'c' ? 2 : 1);
  const bool is_float = kind == 'f' || kind == 'c';
  if (PyLong_CheckExact(value)) {
    const std::optional<std::int64_t> number = plain_integer(value);
    if (!number || kind == 'b' || (kind == 'u' && *number < 0)) return false;
    const int digits = !is_float ? bits - (kind == 'i') : bits == 16 ? 11 : bits == 32 ? 24 : 53;
    return digits >= 63 || (*number < 0 ? ~*number : *number) >> digits == 0;
  }
  const auto fits = [most = bits == 16   ? 65504.0
                            : bits == 32 ? FLT_MAX
                                         : DBL_MAX](double part) {
    return !std::isfinite(part) || std::abs(part) <= most;
  };
  if (PyFloat_CheckExact(value)) return is_float && fits(PyFloat_AS_DOUBLE(value));
  return kind == 'c' && PyComplex_CheckExact(value) && fits(PyComplex_RealAsDouble(value)) &&
         fits(PyComplex_ImagAsDouble(value));
}

class WindowCall {
 public:
  WindowCall(WindowHandle& window, Self group, Kind kind)
      : window_(window),
        group_(group),
        kind_(kind),
        item_(window.dtype->itemsize),
        request_{kVerbs[int(kind) - int(Kind::kPut)], Op::kSum, true,
                 window.object->memory.type()} {}

  // Returns false if it needs Python.
  bool bind(const Arguments& arguments) try {
    return bind_options(arguments) && bind_data(arguments) && fits();
  } catch (const std::exception& error) {
    if (is_interruption(error)) throw;
    return false;
  }

  nb::object run() {
    try {
      if (!apply()) submit();
      nb::object made = result();
      return heed_signals(), made;
    } catch (const std::exception&) {
      // It may have been applied, so making it again must not succeed. A read may be repeated.
      if (kind_ != Kind::kGet)
        give_up(window_, member_, in_words(Summary{.kind = kind_, .peer = member_}));
      throw;
    }
  }

 private:
  enum class Source { kNone, kPythonNumber, kNumPyNumber, kArray };

  // The window's own array, whose dtype says how NumPy converts one element.
  PyArrayObject* view() const { return as_array(view_); }

  bool bind_options(const Arguments& arguments) {
    if (window_.kept.is_none() || (arguments[kAsync] && arguments[kAsync] != Py_False))
      return false;
    view_ = nb::borrow(PyTuple_GET_ITEM(window_.kept.ptr(), 0));
    PyObject* const hold = PyTuple_GET_ITEM(window_.kept.ptr(), 1);
    if (Py_TYPE(hold) == TensorHold::type && TensorHold::of(hold).has_moved()) return false;
    const std::int64_t member = plain_integer(arguments[kPeer]).value_or(-1);
    if (member < 0 || member >= std::ssize(window_.writable)) return false;
    member_ = member;
    offset_ = arguments[kNumber] ? plain_integer(arguments[kNumber]).value_or(-1) : 0;
    timeout_ =
        arguments.is_none(kTimeout) ? group_.p->core->timeout : parse_timeout(arguments[kTimeout]);
    if (kind_ == Kind::kAccumulate || kind_ == Kind::kFetchAdd) {
      const ReduceOp op = arguments.op();
      if (op == ReduceOp::kAverage) return false;
      check_op(op, *window_.dtype);
      request_.op = static_cast<Op>(op);
    }
    return kind_ == Kind::kGet || window_.writable[member];
  }

  bool bind_data(const Arguments& arguments) {
    if (kind_ == Kind::kGet) {
      if (!operands_.read_out(arguments[kOutput], array_, out_, {"out"})) return false;
      return data_ = {array_.data, array_.size}, is_plain();
    }
    if (!is_atomic(request_.verb)) {
      source_ = read(arguments[kInput], cells_);
      data_ = source_ == Source::kArray ? std::span(array_.data, array_.size)
                                        : std::span(cells_, item_);
      return source_ != Source::kNone;
    }
    data_ = {cells_, item_};
    return window_.dtype->is_numeric() &&
           (kind_ == Kind::kFetchAdd || read_element(arguments[kExpected], cells_ + 2 * item_)) &&
           read_element(arguments[kInput], cells_ + item_);
  }

  bool is_plain() const { return array_.dtype == window_.dtype && array_.is_dense(); }

  // A number goes to `cell`, and an array to `array_`.
  Source read(PyObject* value, std::byte* cell) {
    // NumPy only has a stand-in for bfloat16.
    if (!PyArray_CheckExact(value) && window_.dtype->is_numeric() &&
        !window_.dtype->is(Type::kBFloat16)) {
      PyArray_Descr* const dtype = PyArray_DESCR(view());
      if (Py_TYPE(value) == dtype->typeobj)
        return PyArray_ScalarAsCtype(value, cell), Source::kNumPyNumber;
      if (is_convertible(value, dtype)) {
        if (PyArray_SETITEM(view(), reinterpret_cast<char*>(cell), value) < 0)
          throw nb::python_error();
        return Source::kPythonNumber;
      }
    }
    array_.origin = kNumPy, array_.shape.clear();
    return operands_.read(value, array_, {"x"}) && array_.origin != kPythonScalar && is_plain()
               ? Source::kArray
               : Source::kNone;
  }

  bool read_element(PyObject* value, std::byte* cell) {
    source_ = read(value, cell);
    if (source_ != Source::kArray) return source_ != Source::kNone;
    return array_.size == item_ && (std::memcpy(cell, array_.data, item_), true);
  }

  bool fits() {
    const Window& window = *window_.object;
    const std::int64_t whole = window.routes[member_]->length;
    length_ = data_.size() / item_;
    if (offset_ < 0 || offset_ > whole || length_ > whole - offset_) return false;
    return member_ != window.membership->member ||
           !window.memory.overlaps(offset_ * item_, data_.data(), data_.size());
  }

  void describe(Task& task) const {
    task.summary.kind = kind_, task.summary.peer = member_, task.input_size = data_.size();
  }

  // Does the call with this thread's own loads and stores, if it can be done so now.
  bool apply() {
    if (data_.empty() || data_.size() >= kLargeCall) return false;
    request_.size = data_.size(), request_.offset = offset_ * item_, request_.local = data_.data();
    if (!window_.world->rma_engine().origin->apply(*window_.object, member_, request_))
      return false;
    Task task;
    describe(task);
    std::lock_guard lock(journal::calls.lock);
    group_.p->membership().record(task, true);
    return task.finish(), true;
  }

  [[gnu::noinline]] void submit() {
    const bool atomic = is_atomic(request_.verb);
    const auto batch = std::make_shared<Batch>();
    batch->arrays = {
        {atomic ? std::span(cells_, 3 * item_) : data_, atomic || kind_ == Kind::kGet}};
    batch->descriptors = {{request_.verb, request_.op, false, 0, 0, offset_, length_}};
    const auto transfer = std::make_shared<Transfer>(group_.p->shared_membership(), "", member_);
    describe(*transfer);
    transfer->batch = batch;
    operands_.hold();
    OperationHandle handle = start(window_, group_, transfer, timeout_, false, {});
    complete(handle, group_);
  }

  nb::object result() {
    if (kind_ == Kind::kGet) return result_in(out_, array_);
    if (!is_atomic(request_.verb)) return nb::none();
    char* const old = reinterpret_cast<char*>(cells_);
    if (source_ == Source::kPythonNumber) return checked(PyArray_GETITEM(view(), old));
    if (source_ == Source::kNumPyNumber) return checked(PyArray_ToScalar(old, view()));
    Array made;
    operands_.make_out(array_, array_.shape, made, out_);
    std::memcpy(made.data, old, item_);
    return result_in(out_, made);
  }

  WindowHandle& window_;
  const Self group_;
  const Kind kind_;
  const std::size_t item_;
  Request request_;
  nb::object view_;
  int member_;
  std::int64_t offset_, length_;
  Nanos timeout_;

  Operands operands_;
  Array array_;
  coterie::Target out_;
  Source source_ = Source::kNone;  // of the operand that was read last
  std::span<std::byte> data_;
  alignas(kLargestAtomic) std::byte cells_[3 * kLargestAtomic];  // see Request::local
};

// Gives null if the call needs Python.
nb::object natively(const Method& method, PyObject* const* args, int count, PyObject* names) {
  Arguments arguments{};
  if (count == 0 || !method.parse(args, count, names, arguments)) return {};
  const nb::object window = checked(PyObject_GetAttr(args[0], native_name));
  const nb::object group = checked(PyObject_GetAttr(args[0], group_name));
  const Self owner{&nb::cast<Group&>(group), group};
  if (owner.p->core->is_closed()) return {};
  WindowCall call(nb::cast<WindowHandle&>(window), owner, method.kind);
  return call.bind(arguments) ? call.run() : nb::object();
}

PyObject* call(PyObject* self, PyObject* const* args, std::size_t flags, PyObject* names) {
  const Method& method = *reinterpret_cast<Method*>(self);
  return to_python([&] {
    if (tracers::may_be_active()) tracers::refuse(method.function);
    if (nb::object result = natively(method, args, PyVectorcall_NARGS(flags), names)) return result;
    Untraced untraced;
    untraced.begin();
    return checked(PyObject_Vectorcall(method.function, args, flags, names));
  });
}

}  // namespace

void bind_window_methods(nb::module_& module) {
  native_name = PyUnicode_InternFromString("_native");
  group_name = PyUnicode_InternFromString("_group");
  module.def("for_windows", [](nb::object object) {
    if (Py_TYPE(object.ptr()) != method_type) throw nb::type_error("not a native method");
    Method& method = *reinterpret_cast<Method*>(object.ptr());
    if (method.kind < Kind::kPut || method.kind > Kind::kCompareSwap) {
      throw nb::value_error("a window has no such call");
    }
    method.call = call;
    for (int i = 0; i < method.count; ++i) {
      for (const auto& [name, slot] : kParameters) {
        if (!PyUnicode_CompareWithASCIIString(method.names[i], name)) method.slots[i] = slot;
      }
    }
    return object;
  });
}

}  // namespace coterie::rma
