// coterie._native.shortcuts: the calls of coterie.mpi that programs make in their inner loops.
//
// For ordinary arguments each does what its Python function would, through the same public methods
// of a Group. Given any others it does nothing, and returns null to have that function called.
#include <bit>

#include "python/arrays.hpp"
#include "python/group.hpp"
#include "python/hooks.hpp"
#include "python/method.hpp"
#include "python/submodules.hpp"

// It needs the settings of python/interpreter.hpp.
#include <numpy/arrayscalars.h>

namespace coterie {
namespace {

constexpr long kAnyone = -1, kNobody = -2;  // ANY_SOURCE and ANY_TAG; PROC_NULL

constinit Hook failures("coterie.mpi._errors", "FAILURES"),
    in_place("coterie.mpi._memory", "IN_PLACE"), stall("coterie.mpi._context", "STALL"),
    op_class("coterie.mpi._ops", "Op"), place("coterie.mpi._moves", "place"),
    reduce_pickles("coterie.mpi._objects", "reduce_pickles");

constexpr char kBuffers[] = "coterie.mpi._buffers";
constinit Hook readable(kBuffers, "readable"), writable(kBuffers, "writable"),
    readable_bytes(kBuffers, "readable_bytes"), equal_blocks(kBuffers, "equal_blocks"),
    varying_blocks(kBuffers, "varying_blocks");

PyObject* interned(const char* name) { return PyUnicode_InternFromString(name); }

nb::object attribute(nb::handle object, PyObject* name) {
  return checked(PyObject_GetAttr(object.ptr(), name));
}

nb::object view_of(PyObject* buffer, Hook& reader) {
  return checked(PyObject_CallOneArg(reader.get().ptr(), buffer));
}

template <class... Names>
PyObject* keywords(Names... names) {
  return PyTuple_Pack(sizeof...(names), interned(names)...);
}

// Below all ranks and tags, unless it is a plain integer.
long number(PyObject* value) { return plain_integer(value).value_or(kNobody - 1); }

PyObject* or_none(PyObject* value) { return number(value) == kAnyone ? Py_None : value; }

struct Comm {
  explicit Comm(nb::handle self) {
    static PyObject *const state = interned("_state"), *const name = interned("group");
    context = attribute(self, state), group = attribute(context, name);
    static const nb::handle group_class = nb::type<Group>();
    if (!PyObject_TypeCheck(group.ptr(), reinterpret_cast<PyTypeObject*>(group_class.ptr())))
      return;
    const Planner& planner = nb::inst_ptr<Group>(group)->core->planner();
    rank = planner.rank, size = planner.size;
  }

  bool can_send(PyObject* dest, PyObject* tag) const {
    return 0 <= number(dest) && number(dest) < size && number(tag) >= 0;
  }
  bool can_receive(PyObject* source, PyObject* tag) const {
    return kAnyone <= number(source) && number(source) < size && number(tag) >= kAnyone;
  }

  // The last of the arguments have the `names`. Gives null if the method has raised.
  template <class... Values>
  nb::object try_call(PyObject* method, PyObject* names, Values... values) const {
    PyObject* const all[] = {group.ptr(), values...};
    const std::size_t positional = std::size(all) - PyTuple_GET_SIZE(names);
    return nb::steal(PyObject_VectorcallMethod(method, all, positional, names));
  }
  template <class... Values>
  nb::object call(PyObject* method, PyObject* names, Values... values) const {
    nb::object result = try_call(method, names, values...);
    if (!result) raise_translated();
    return result;
  }
  [[noreturn, gnu::noinline]] void raise_translated() const {
    nb::python_error cause;
    if (!cause.matches(failures.get())) throw cause;
    const nb::object error = context.attr("failure")(cause.value());
    PyException_SetCause(error.ptr(), cause.value().inc_ref().ptr());
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }

  nb::object context, group;
  int rank = 0, size = 0;  // which is 0 if the communicator has been freed
};

// Messages.

// Returns false, with nothing sent, for a message that is not small or can't leave soon.
bool send_small(const Comm& comm, PyObject* buffer, PyObject* dest, PyObject* tag) {
  static PyObject *const eager = interned("eager"), *const backlog = interned("backlog"),
                         *const send = interned("send"), *const names = keywords("tag", "timeout");
  if (!comm.can_send(dest, tag)) return false;
  const nb::object data = view_of(buffer, readable);
  if (long(size_of(data)) > number(attribute(comm.context, eager).ptr()) ||
      is_true(attribute(comm.context, backlog))) {
    return false;
  }
  if (comm.try_call(send, names, data.ptr(), dest, tag, stall.get().ptr())) return true;
  nb::python_error error;
  if (!error.matches(failures.get())) throw error;
  return false;
}

// `found` is a tuple or an Envelope, either of which starts with the source, the tag and the size.
nb::object describe(PyObject* status, nb::handle found) {
  static PyObject* const names = keywords("source", "tag", "count", "cancelled");
  for (int i = 0; status != Py_None && i < 4; ++i) {
    PyObject* const value = i < 3 ? PyStructSequence_GET_ITEM(found.ptr(), i) : Py_False;
    if (PyObject_SetAttr(status, PyTuple_GET_ITEM(names, i), value)) throw nb::python_error();
  }
  return nb::none();
}

nb::object receive(const Comm& comm, nb::handle room, PyObject* source, PyObject* tag,
                   PyObject* status) {
  static PyObject *const recv_into = interned("recv_into"), *const names = keywords("tag");
  return describe(status, comm.call(recv_into, names, room.ptr(), or_none(source), or_none(tag)));
}

nb::object send(const Comm& comm, const Arguments& given) {
  const auto [buffer, dest, tag] = std::tuple(given[0], given[1], given[2]);
  return send_small(comm, buffer, dest, tag) ? nb::none() : nb::object();
}

nb::object recv(const Comm& comm, const Arguments& given) {
  const auto [buffer, source, tag, status] = std::tuple(given[0], given[1], given[2], given[3]);
  if (!comm.can_receive(source, tag)) return {};
  return receive(comm, view_of(buffer, writable), source, tag, status);
}

nb::object sendrecv(const Comm& comm, const Arguments& given) {
  const auto [sent, dest, send_tag] = std::tuple(given[0], given[1], given[2]);
  const auto [taken, source, tag, status] = std::tuple(given[3], given[4], given[5], given[6]);
  nb::object room;
  if (number(source) != kNobody || status != Py_None) {
    if (!comm.can_receive(source, tag)) return {};
    room = view_of(taken, writable);
  }
  if (number(dest) != kNobody && !send_small(comm, sent, dest, send_tag)) return {};
  return room ? receive(comm, room, source, tag, status) : nb::none();
}

nb::object probe(const Comm& comm, const Arguments& given) {
  static PyObject *const method = interned("probe"), *const names = keywords("tag");
  const auto [source, tag, status] = std::tuple(given[0], given[1], given[2]);
  if (!comm.can_receive(source, tag)) return {};
  describe(status, comm.call(method, names, or_none(source), or_none(tag)));
  return nb::bool_(true);
}

// Collectives on buffers.

bool is_in_place(PyObject* buffer) { return buffer == Py_None || in_place.get().is(buffer); }

// Null unless it is an Op.
nb::object operator_of(nb::handle op) {
  static PyObject* const state = interned("_state");
  return op.type().is(op_class.get()) ? attribute(op, state) : nb::object();
}

nb::object all_reduce(const Comm& comm, const Arguments& given) {
  static PyObject *const dtypes = interned("dtypes"), *const kernel = interned("kernel"),
                         *const method = interned("all_reduce"), *const names = keywords("out");
  const nb::object out = view_of(given[1], writable), op = operator_of(given[2]);
  const nb::object x = is_in_place(given[0]) ? out : view_of(given[0], readable);
  if (!op) return {};
  PyArray_Descr* const dtype = PyArray_DESCR(as_array(x));
  if (dtype != PyArray_DESCR(as_array(out)) || !PyArray_SAMESHAPE(as_array(x), as_array(out)) ||
      PySet_Contains(attribute(op, dtypes).ptr(), reinterpret_cast<PyObject*>(dtype)) != 1) {
    return {};
  }
  comm.call(method, names, x.ptr(), attribute(op, kernel).ptr(), out.ptr());
  return nb::none();
}

// As in coterie/mpi/_buffers.py.
struct Blocks {
  Blocks(PyObject* buffer, int ranks, bool writes, bool varies)
      : all((varies ? varying_blocks : equal_blocks).get()(nb::handle(buffer), ranks, writes)),
        data(PyTuple_GET_ITEM(all.ptr(), 0)),
        lengths(PyTuple_GET_ITEM(all.ptr(), 1)) {}

  const nb::object all;
  PyObject *const data, *const lengths;
};

nb::object finish(const Comm& comm, const Blocks& room, nb::handle result) {
  const nb::handle arrived = PyTuple_GET_ITEM(result.ptr(), 1);
  if (room.data != Py_None && arrived.equal(nb::handle(room.lengths))) return nb::none();
  return place(comm.context, room.all, result, nb::none());
}

template <bool kVaries>
nb::object all_gather(const Comm& comm, const Arguments& given) {
  static PyObject *const method = interned("all_gather"), *const names =
                                                              keywords("out", "return_counts");
  if (is_in_place(given[0])) return {};
  const nb::object data = view_of(given[0], readable_bytes);
  if (PyArray_NDIM(as_array(data)) > 1) return {};
  const Blocks room(given[1], comm.size, true, kVaries);
  return finish(comm, room, comm.call(method, names, data.ptr(), room.data, Py_True));
}

template <bool kVaries>
nb::object all_to_all(const Comm& comm, const Arguments& given) {
  static PyObject *const method = interned("all_to_all"), *const names = keywords("counts", "out",
                                                                                  "return_counts");
  if (is_in_place(given[0])) return {};
  const Blocks sent(given[0], comm.size, false, kVaries);
  if (sent.data == Py_None) return {};
  const Blocks room(given[1], comm.size, true, kVaries);
  return finish(comm, room, comm.call(method, names, sent.data, sent.lengths, room.data, Py_True));
}

// Reductions of objects, as coterie/mpi/_objects.py describes them. A number travels in its header.

enum Form : std::int64_t { kPickle, kFloat, kInt, kBool, kFloat64, kInt64, kForms = 8 };
enum Reduction : std::int64_t { kAllReduce, kReduce, kScan, kExscan, kReductions };
constexpr std::int64_t kOps = 32;

struct Header {
  std::int64_t label, value;
};

// Its label is only its form.
Header header_of(PyObject* value) {
  const PyTypeObject* const type = Py_TYPE(value);
  if (type == &PyFloat_Type || type == &PyDoubleArrType_Type) {
    return {type == &PyFloat_Type ? kFloat : kFloat64,
            std::bit_cast<std::int64_t>(PyFloat_AS_DOUBLE(value))};
  }
  if (type == &PyLongArrType_Type) return {kInt64, PyArrayScalar_VAL(value, Long)};
  if (type != &PyLong_Type && type != &PyBool_Type) return {kPickle, 0};
  int overflow;
  const std::int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
  return {overflow ? kPickle : type == &PyBool_Type ? kBool : kInt, whole};
}

nb::object number_in(Header header) {
  const std::int64_t form = header.label % kForms;
  if (form == kFloat) return nb::float_(std::bit_cast<double>(header.value));
  if (form == kInt) return nb::int_(header.value);
  if (form == kBool) return nb::bool_(header.value != 0);
  PyArray_Descr* const dtype = PyArray_DescrFromType(form == kFloat64 ? NPY_DOUBLE : NPY_LONG);
  const nb::object kept = nb::steal(reinterpret_cast<PyObject*>(dtype));
  return checked(PyArray_Scalar(&header.value, dtype, nullptr));
}

template <Reduction kReduction>
nb::object reduce_number(const Comm& comm, const Arguments& given) {
  static PyObject *const method = interned("all_gather"), *const names = keywords("out"),
                         *const number_name = interned("number"),
                         *const on_objects = interned("on_objects");
  const nb::object op = operator_of(given[1]);
  const long root = kReduction == kReduce ? number(given[2]) : 0;
  Header own = header_of(given[0]);
  if (!op || own.label == kPickle || root < 0 || root >= comm.size) return {};
  const std::int64_t label =
      ((root * kOps + number(attribute(op, number_name).ptr())) * kReductions + kReduction) *
      kForms;
  own.label += label;

  const npy_intp one = 2, all = 2 * comm.size;
  const nb::object sent = checked(PyArray_SimpleNew(1, &one, NPY_INT64)),
                   gathered = checked(PyArray_SimpleNew(1, &all, NPY_INT64));
  std::memcpy(data_of(sent), &own, sizeof own);
  comm.call(method, names, sent.ptr(), gathered.ptr());
  const std::span headers(reinterpret_cast<const Header*>(data_of(gathered)), comm.size);
  const nb::object function = attribute(op, on_objects);
  for (const Header& each : headers) {
    if (each.label <= label + kPickle || each.label > label + kInt64)
      return reduce_pickles(comm.context, gathered, nb::handle(given[0]), function);
  }
  const int count = kReduction == kScan     ? comm.rank + 1
                    : kReduction == kExscan ? comm.rank
                    : kReduction == kReduce ? (root == comm.rank) * comm.size
                                            : comm.size;
  nb::object total = count ? number_in(headers[0]) : nb::none();
  for (int rank = 1; rank < count; ++rank) total = function(total, number_in(headers[rank]));
  return total;
}

using Body = nb::object (*)(const Comm&, const Arguments&);

template <Body body>
PyObject* call(PyObject* self, PyObject* const* args, std::size_t flags, PyObject* names) {
  const Method& method = *reinterpret_cast<Method*>(self);
  return to_python([&] {
    Arguments given{};
    if (const int count = PyVectorcall_NARGS(flags);
        count > 0 && method.parse(args, count, names, given)) {
      for (int i = method.required; i < method.positional; ++i) {
        PyObject* const defaults = PyFunction_GET_DEFAULTS(method.function);
        if (!given[i]) given[i] = PyTuple_GET_ITEM(defaults, i - method.required);
      }
      const Comm comm(args[0]);
      if (nb::object result = comm.size ? body(comm, given) : nb::object()) return result;
    }
    return checked(PyObject_Vectorcall(method.function, args, flags, names));
  });
}

constexpr std::pair<std::string_view, vectorcallfunc> kCalls[] = {
    {"Send", call<send>},
    {"Recv", call<recv>},
    {"Sendrecv", call<sendrecv>},
    {"Probe", call<probe>},
    {"Allreduce", call<all_reduce>},
    {"Allgather", call<all_gather<false>>},
    {"Allgatherv", call<all_gather<true>>},
    {"Alltoall", call<all_to_all<false>>},
    {"Alltoallv", call<all_to_all<true>>},
    {"allreduce", call<reduce_number<kAllReduce>>},
    {"reduce", call<reduce_number<kReduce>>},
    {"scan", call<reduce_number<kScan>>},
    {"exscan", call<reduce_number<kExscan>>},
};

const Submodule submodule("shortcuts", [](nb::module_& module) {
  module.def("for_mpi", [](nb::object object, const nb::str& name) {
    if (Py_TYPE(object.ptr()) != method_type) throw nb::type_error("not a native method");
    const auto found =
        std::ranges::find(kCalls, name.c_str(), [](auto& each) { return each.first; });
    if (found == std::end(kCalls)) throw nb::value_error("this call has no shortcut");
    Method& method = *reinterpret_cast<Method*>(object.ptr());
    method.call = found->second;
    for (int i = 0; i < method.count; ++i) method.slots[i] = static_cast<Slot>(i);
    return object;
  });
});

}  // namespace
}  // namespace coterie
