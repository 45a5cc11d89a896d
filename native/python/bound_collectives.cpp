// The arguments of the collectives.
#include <Python.h>
#include <marshal.h>

#include "engine/agreed_flags.hpp"
#include "python/bound_call.hpp"
#include "python/dtypes.hpp"
#include "python/hooks.hpp"
#include "python/signals.hpp"

namespace coterie {
namespace {

using enum Kind;

constinit Hook check_lists("coterie._calls.lists", "check_lists");
constinit Hook check_list("coterie._calls.lists", "check_list");
constinit Hook check_edges("coterie._calls.lists", "plain_edges");

// As in coterie/_calls/numbers.py. NumPy's float64 is a float.
bool is_number(PyObject* value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value) ||
         Py_TYPE(value) == &PyDoubleArrType_Type;
}

// Another rank may pass Python's bool for NumPy's, and that travels as an int.
bool is_reduced_as_number(PyObject* value) {
  return !PyArray_CheckExact(value) && (is_number(value) || Py_TYPE(value) == &PyBoolArrType_Type);
}

bool is_lone_flag(const Array& array) { return array.ndim() == 0 && array.dtype->is(Type::kBool); }

bool is_list(PyObject* value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

// If no rank's integers are larger than this, no step of the reduction overflows or rounds.
std::int64_t largest_safe(ReduceOp op, int ranks) {
  const int bits = op == ReduceOp::kAverage ? 53 : 62;
  if (op == ReduceOp::kProd) return std::int64_t{1} << bits / ranks;
  return (std::int64_t{1} << bits) / (op == ReduceOp::kSum || op == ReduceOp::kAverage ? ranks : 1);
}

nb::object list_of(nb::handle item) {
  nb::object list = checked(PyList_New(1));
  PyList_SET_ITEM(list.ptr(), 0, item.inc_ref().ptr());
  return list;
}

}  // namespace

COTERIE_HOT bool BoundCollective::bind(Kind kind, const Arguments& arguments,
                                       const Planner& planner) {
  CollectiveCall& call = request.call;
  call.kind = kind;
  set_descriptor(call);
  if (numbers) [[unlikely]] {
    call.number_flags = nb::cast<std::uint32_t>(numbers[0]);
    if (const nb::object share = numbers[1]; !share.is_none()) set_exact(arguments, share);
  }
  if (arguments[kPeer]) call.peer = arguments.rank("root", planner.size);
  bool is_bound = true;
  switch (kind) {
    case kAllReduce:
    case kReduce:
    case kReduceScatter:
    case kScan:
      is_bound = bind_reduction(arguments, planner);
      break;
    case kAllReduceMany:
      is_bound = bind_many(arguments, planner);
      break;
    case kAllGather:
    case kGather:
    case kAllToAll:
      is_bound = bind_rows(arguments, planner);
      break;
    case kBroadcast:
    case kScatter:
    case kShift:
      is_bound = bind_spread(arguments, planner);
      break;
    case kExchange:
      is_bound = bind_exchange(arguments, planner);
      break;
    case kBarrier:
      break;
    case kSplit:
      is_bound = bind_split(arguments, planner);
      break;
    default:
      bind_objects(arguments, planner);
  }
  if (!is_bound) return false;
  std::size_t size = call.in.size;
  for (const Array& in : call.ins) size += in.size;
  prepare(size, [&]() __attribute__((always_inline)) { request.prepare(planner); });
  return true;
}

COTERIE_HOT bool BoundCollective::read_out(const Arguments& arguments) {
  return arguments.is_none(kOutput) ||
         operands.read_out(arguments[kOutput], request.call.out, target_, {"out"});
}

void BoundCollective::set_exact(const Arguments& arguments, nb::handle share) {
  PyObject* const bytes =
      operands.keep(checked(PyMarshal_WriteObjectToString(share.ptr(), Py_MARSHAL_VERSION)));
  request.call.exact = std::as_bytes(std::span(PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes)));
  if (finish) return;
  request.call.number_flags |= agreed_flags::kNumbers;
  with_numbers_ = std::make_unique<Arguments>(arguments);
  for (PyObject* each : arguments) {
    if (each) operands.keep(nb::borrow(each));
  }
}

// As `read` and `carried` in coterie/_calls/exact.py. Gives the number as Python's own, or null if
// it is too large for the kernels.
nb::object BoundCollective::read_number(PyObject* value, int ranks, Array& array, Target& target) {
  const ReduceOp op = request.call.op;
  const bool is_numpys = PyArray_IsScalar(value, Generic);
  nb::object number = nb::borrow(value), carried;
  if (PyFloat_Check(value)) {
    carried = number = is_numpys ? nb::float_(PyFloat_AS_DOUBLE(value)) : number;
  } else {
    if (is_numpys)
      check_op(op, DType::of(Type::kBool)), number = nb::bool_(PyObject_IsTrue(value) == 1);
    int overflow;
    const std::int64_t whole = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow),
                       most = largest_safe(op, ranks);
    if (overflow) return {};
    if (whole > most || whole < -most) request.call.number_flags |= agreed_flags::kMayOverflow;
    carried = op == ReduceOp::kAverage ? nb::object(nb::float_(double(whole))) : nb::int_(whole);
    target.stays_bool =
        PyBool_Check(number.ptr()) && op != ReduceOp::kSum && op != ReduceOp::kAverage;
  }
  operands.read(carried.ptr(), array, {"x"});
  array.origin = is_numpys ? kNumPyScalar : kPythonScalar;
  return number;
}

COTERIE_HOT bool BoundCollective::bind_reduction(const Arguments& arguments,
                                                 const Planner& planner) {
  CollectiveCall& call = request.call;
  PyObject* const x = arguments[kInput];
  if (arguments[kOp] && Py_TYPE(arguments[kOp])->tp_call && !operands.converts) return false;
  call.op = arguments.op();
  call.exclusive = arguments.flag(kFlag, "exclusive");
  if (arguments[kLayout] && !operands.converts) {
    if (!PyUnicode_Check(arguments[kLayout]) ||
        PyUnicode_CompareWithASCIIString(arguments[kLayout], "block"))
      return false;
  }
  if (is_reduced_as_number(x)) {
    if (!arguments.is_none(kOutput) || !method) return false;
    const nb::object number = read_number(x, planner.size, call.in, target_);
    if (!number) return false;
    set_exact(arguments, list_of(number));
  } else if (!operands.read(x, call.in, {"x"}) || (is_lone_flag(call.in) && !operands.converts)) {
    return false;
  }
  if (call.kind == kReduceScatter) {
    require(call.in.ndim() > 0, "reduce_scatter cuts axis 0, and a scalar has none");
    arguments.counts(call.counts, planner.size, call.in.shape[0]);
  }
  if (!arguments.is_none(kOutput)) return read_out(arguments);
  if (call.kind == kReduceScatter) {
    Dims shape = call.in.shape;
    cut_rows(call.counts, planner.size, shape[0]);
    shape[0] = call.counts[planner.rank];
    operands.make_out(call.in, shape, call.out, target_);
  } else if (call.kind == kReduce ? call.peer == planner.rank
                                  : planner.rank > 0 || !call.exclusive) {
    operands.make_out(call.in, call.in.shape, call.out, target_);
  }
  return true;
}

bool BoundCollective::bind_many(const Arguments& arguments, const Planner& planner) {
  CollectiveCall& call = request.call;
  const bool has_outs = !arguments.is_none(kOutput);
  const nb::handle given = arguments[kInput], given_outs = has_outs ? arguments[kOutput] : Py_None;
  if (!is_list(given.ptr()) ||
      (has_outs && (!is_list(given_outs.ptr()) || nb::len(given_outs) != nb::len(given)))) {
    check_lists(given, given_outs);
  }
  // Copies, since Python code that runs meanwhile could change the lists.
  const nb::tuple xs(given), outs = has_outs ? nb::tuple(given_outs) : xs;
  call.op = arguments.op();
  const Py_ssize_t count = std::min(xs.size(), outs.size());
  call.ins.resize(count), call.outs.resize(count), targets_.resize(count);
  nb::object values;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject *const x = PyTuple_GET_ITEM(xs.ptr(), i), *const out = PyTuple_GET_ITEM(outs.ptr(), i);
    Array& in = call.ins[i];
    targets_[i] = {};
    if (is_reduced_as_number(x)) {
      const nb::object number =
          has_outs || !method ? nb::object() : read_number(x, planner.size, in, targets_[i]);
      if (!number) return false;
      if (!values) values = nb::dict();
      values[nb::int_(i)] = list_of(number);
    } else if (!operands.read(x, in, {"xs[%zd]", i}) || (is_lone_flag(in) && !operands.converts)) {
      return false;
    }
    // Python leaves out the outs of its numbers.
    if (!has_outs || (numbers && out == Py_None)) {
      operands.make_out(in, in.shape, call.outs[i], targets_[i]);
    } else if (!operands.read_out(out, call.outs[i], targets_[i], {"out[%zd]", i})) {
      return false;
    }
  }
  if (!values) return true;
  nb::list carriers;
  for (const Array& in : call.ins) carriers.append(in.dtype->name.c_str());
  Arguments own = arguments;
  own[kInput] = xs.ptr();
  set_exact(own, nb::make_tuple(values, carriers));
  return true;
}

COTERIE_HOT bool BoundCollective::bind_rows(const Arguments& arguments, const Planner& planner) {
  CollectiveCall& call = request.call;
  PyObject* const x = arguments[kInput];
  const bool cuts = call.kind == kAllToAll;
  call.loose = arguments.flag(kWithCounts, "return_counts");
  if (cuts && is_list(x)) return bind_list(arguments, planner);
  if (!operands.read(x, call.in, {"x"})) return false;
  dtype_ = operands.keep(nb::borrow(operands.last_dtype()));
  if (!PyArray_CheckExact(x) && is_number(x) && !cuts) {
    if (!arguments.is_none(kOutput) || !arguments.is_none(kCounts) || !method) return false;
    const nb::object number = PyFloat_Check(x) ? nb::float_(PyFloat_AS_DOUBLE(x)) : nb::borrow(x);
    set_exact(arguments, nb::make_tuple(list_of(number), nb::tuple(), nb::make_tuple(1)));
  }
  const int ndim = call.in.ndim();
  require(ndim > 0 || !cuts, "all_to_all cuts an axis, and a scalar has none");
  call.axis = arguments.axis(kAxis, cuts ? "split_axis" : "axis", std::max(ndim, 1));
  if (cuts) {
    call.concat_axis = arguments.axis(kConcatAxis, "concat_axis", ndim);
    arguments.counts(call.counts, planner.size, call.in.shape[call.axis]);
  } else if (!arguments.is_none(kCounts)) {
    arguments.lengths(call.counts, planner.size);
    call.out_counts = call.counts;
  }
  return read_out(arguments);
}

COTERIE_HOT bool BoundCollective::bind_spread(const Arguments& arguments, const Planner& planner) {
  CollectiveCall& call = request.call;
  PyObject* const x = arguments[kInput];
  bool gives = call.peer == planner.rank;
  if (call.kind == kShift) {
    if (arguments[kNumber] && !plain_integer(arguments[kNumber]) && !operands.converts)
      return false;
    call.by = arguments.integer("by", 1);
    call.periodic = arguments.flag(kFlag, "periodic");
    gives = call.periodic || (call.by >= -planner.rank && call.by < planner.size - planner.rank);
  } else if (x == Py_None || is_number(x)) {
    // Python's numbers have no dtype that must agree, unless some rank passes an array.
    if (call.descriptor.empty()) call.number_flags |= agreed_flags::kNumbers;
    if (x == Py_None && gives) {
      throw BadArgument(BadArgument::kType, "x is None on rank " + std::to_string(call.peer) +
                                                ", the root, which is the one that must give it");
    }
  }
  if (x != Py_None || gives) {
    if (!operands.read(x, call.in, {"x"})) return false;
    origin_ = call.in.origin;
  }
  if (call.kind == kScatter) {
    require(!call.in || call.in.ndim() > 0, "scatter cuts axis 0, and a scalar has none");
    arguments.counts(call.counts, planner.size,
                     call.in ? std::optional(call.in.shape[0]) : std::nullopt);
  }
  if (call.kind == kBroadcast && gives && arguments.is_none(kOutput)) {
    operands.make_out(call.in, call.in.shape, call.out, target_);
  }
  return read_out(arguments);
}

bool BoundCollective::bind_list(const Arguments& arguments, const Planner& planner) {
  CollectiveCall& call = request.call;
  const nb::tuple xs(nb::handle{arguments[kInput]});
  // It may be a list of numbers.
  const auto is_array = [](nb::handle each) {
    return PyArray_CheckExact(each.ptr()) || is_tensor(each.ptr());
  };
  if (!operands.converts && (xs.size() == 0 || !is_array(xs[0]))) return false;
  const bool has_outs = !arguments.is_none(kOutput);
  const nb::handle given_outs = has_outs ? arguments[kOutput] : Py_None;
  if (std::ssize(xs) != planner.size || arguments[kCounts] || arguments[kAxis] ||
      arguments[kConcatAxis] ||
      (has_outs && (!is_list(given_outs.ptr()) || nb::len(given_outs) != xs.size()))) {
    const auto given = [&](Slot slot) {
      return arguments[slot] ? nb::borrow(arguments[slot]) : nb::int_(0);
    };
    check_list(planner.size, xs, arguments.is_none(kCounts) ? nb::none() : given(kCounts),
               given(kAxis), given(kConcatAxis), given_outs);
  }
  const nb::tuple outs = has_outs ? nb::tuple(given_outs) : nb::tuple();
  call.ins.resize(xs.size()), call.outs.resize(outs.size()), targets_.resize(outs.size());
  for (Py_ssize_t i = 0; i < std::ssize(xs); ++i) {
    if (!operands.read(xs[i].ptr(), call.ins[i], {"x[%zd]", i})) return false;
  }
  for (Py_ssize_t i = 0; i < std::ssize(outs); ++i) {
    if (!operands.read_out(outs[i].ptr(), call.outs[i], targets_[i], {"out[%zd]", i})) return false;
  }
  origin_ = call.ins.at(planner.rank).origin;
  return true;
}

bool BoundCollective::bind_exchange(const Arguments& arguments, const Planner& planner) {
  CollectiveCall& call = request.call;
  const bool has_outs = !arguments.is_none(kOutput);
  nb::object xs = nb::borrow(arguments[kInput]), sources = nb::borrow(arguments[kCounts]);
  nb::object outs = has_outs ? nb::borrow(arguments[kOutput]) : nb::none();
  SmallVector<PyObject*, 8> arrays;  // the inputs, and then the outs
  const auto read_edges = [&] {
    arrays.clear(), call.targets.clear();
    if (!PyDict_CheckExact(xs.ptr()) || !is_list(sources.ptr())) return false;
    read_ranks(sources.ptr(), "sources", planner.size, call.sources);
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(xs.ptr(), &at, &key, &value);) {
      const std::int64_t rank = plain_integer(key).value_or(-1);
      if (rank < 0 || rank >= planner.size) return false;
      call.targets.push_back(rank), arrays.push_back(operands.keep(nb::borrow(value)));
    }
    if (!has_outs) return true;
    if (!PyDict_CheckExact(outs.ptr()) || nb::len(outs) != call.sources.size()) return false;
    for (const int rank : call.sources) {
      if (!(value = PyDict_GetItem(outs.ptr(), nb::int_(rank).ptr()))) return false;
      arrays.push_back(operands.keep(nb::borrow(value)));
    }
    return true;
  };
  if (!read_edges()) {
    if (!operands.converts) return false;
    const nb::object plain = check_edges(planner.size, xs, sources, outs);
    xs = plain[0], sources = plain[1], outs = plain[2];
    if (!read_edges()) return false;
  }
  const std::size_t count = call.targets.size();
  call.ins.resize(count), call.outs.resize(arrays.size() - count),
      targets_.resize(arrays.size() - count);
  for (std::size_t i = 0; i < count; ++i) {
    if (!operands.read(arrays[i], call.ins[i], {"the array for rank %zd", call.targets[i]}))
      return false;
  }
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    if (!operands.read_out(arrays[count + i], call.outs[i], targets_[i],
                           {"out[%zd]", call.sources[i]}))
      return false;
  }
  if (count) origin_ = call.ins[0].origin;
  return true;
}

bool BoundCollective::bind_split(const Arguments& arguments, const Planner& planner) {
  PyObject* const color = arguments[kInput];
  const bool has_key = !arguments.is_none(kNumber);
  const bool is_plain =
      (PyLong_CheckExact(color) || PyUnicode_CheckExact(color) || color == Py_None) &&
      (!has_key || PyLong_CheckExact(arguments[kNumber]));
  if (!is_plain && !operands.converts) return false;
  const nb::object key = has_key ? nb::borrow(arguments[kNumber]) : nb::int_(planner.rank);
  const nb::object choice = checked(PyTuple_Pack(2, color, key.ptr()));
  operands.read_bytes(pickle(choice, {"color"}, planner), request.call.in);
  object_ = operands.keep(choice);
  return true;
}

void BoundCollective::bind_objects(const Arguments& arguments, const Planner& planner) {
  CollectiveCall& call = request.call;
  const bool is_root = call.peer == planner.rank;
  const auto read = [&](nb::handle value, Array& array, Name name) {
    operands.read_bytes(raw ? nb::borrow(value) : pickle(value, name, planner), array);
  };
  if (call.kind == kAllToAllObject || (call.kind == kScatterObject && is_root)) {
    const nb::object values = by_rank(arguments[kInput], "objs", planner.size);
    call.ins.resize(planner.size);
    for (Py_ssize_t i = 0; i < planner.size; ++i) read(values[i], call.ins[i], {"objs[%zd]", i});
  } else if (call.kind != kScatterObject && (call.kind != kBroadcastObject || is_root)) {
    object_ = operands.keep(nb::borrow(arguments[kInput] ? arguments[kInput] : Py_None));
    read(object_, call.in, {"obj"});
  }
  if (raw && !arguments.is_none(kOutput)) {
    bytes_of(arguments[kOutput], true);
    operands.read_bytes(nb::borrow(arguments[kOutput]), call.out);
    target_ = {arguments[kOutput], Target::kGiven};
  }
}

COTERIE_HOT nb::object BoundCollective::run(Group& group, nb::handle self) {
  {
    Waiter waiter(group, self, request, &operands);
    const bool finished = group.core->run(request, waiter);
    waiter.resume();
    if (!finished) throw Interruption();
  }
  if (request.failure) [[unlikely]]
    group.raise_for(self, request.failure);
  return make_result(self);
}

void BoundCollective::begin() {
  group().core->start(request);
  if (PyErr_CheckSignals() == 0) [[likely]]
    return;
  abandon();
  throw Interruption();
}

bool BoundCollective::withdraw() {
  if (!std::exchange(unclaimed_, true)) ++group().unclaimed;
  return true;
}

void BoundCollective::claim() {
  if (std::exchange(unclaimed_, false)) --group().unclaimed;
  release();
}

}  // namespace coterie
