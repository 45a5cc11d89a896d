// coterie._native.shortcuts: the calls of coterie.mpi that programs make in their inner loops.
//
// For ordinary arguments each does what its Python function would, through the same public methods
// of a Group. Given any others it does nothing, and returns null to have that function called.
#include <Python.h>
#include <structmember.h>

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

constinit Hook request_class("coterie.mpi._requests", "Request"),
    no_work("coterie.mpi._requests", "NO_WORK"),
    describe_later("coterie.mpi._messages", "describe");

constexpr char kBuffers[] = "coterie.mpi._buffers";
constinit Hook readable(kBuffers, "readable"), writable(kBuffers, "writable"),
    readable_bytes(kBuffers, "readable_bytes"), writable_bytes(kBuffers, "writable_bytes"),
    equal_blocks(kBuffers, "equal_blocks"), varying_blocks(kBuffers, "varying_blocks");

// An entry of a class's __slots__. It is reached by its offset, as the interpreter would, since the
// look-ups by name came to as much as a small call itself.
class Field {
 public:
  constexpr Field(const char* module, const char* owner, const char* name)
      : owner_(module, owner), name_(name) {}

  nb::object get(nb::handle object) {
    PyObject** const place = in(object);
    return place && *place ? nb::borrow(*place) : nb::getattr(object, name_);
  }
  void set(nb::handle object, nb::handle value) {
    PyObject** const place = in(object);
    if (!place) return nb::setattr(object, name_, value);
    nb::steal(std::exchange(*place, value.inc_ref().ptr()));
  }

 private:
  // Null if the object is of another class.
  PyObject** in(nb::handle object) {
    const nb::handle owner = owner_.get();
    if (!offset_) [[unlikely]] {
      const nb::object member = owner.attr(name_);
      if (Py_TYPE(member.ptr()) != &PyMemberDescr_Type) throw std::logic_error("not a slot");
      offset_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
    }
    if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(owner.ptr())))
      return nullptr;
    return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

  Hook owner_;
  const char* name_;
  Py_ssize_t offset_ = 0;
};

constexpr char kContext[] = "coterie.mpi._context", kOperators[] = "coterie.mpi._ops",
               kRequests[] = "coterie.mpi._requests";
constinit Field state("coterie.mpi._handles", "Handle", "_state"),
    group_of(kContext, "Context", "group"), eager(kContext, "Context", "eager"),
    backlog(kContext, "Context", "backlog"), pickle(kContext, "Context", "pickle"),
    op_number(kOperators, "Operator", "number"), on_objects(kOperators, "Operator", "on_objects"),
    kernel(kOperators, "Operator", "kernel"), dtypes(kOperators, "Operator", "dtypes"),
    status_fields[] = {{kRequests, "Status", "source"},
                       {kRequests, "Status", "tag"},
                       {kRequests, "Status", "count"},
                       {kRequests, "Status", "cancelled"}};

// A method of Group, and the names of the last arguments that it is called with.
struct GroupCall {
  template <class... Names>
  explicit GroupCall(nb::handle group, const char* name, Names... keywords)
      : method(nb::getattr(group.type(), name).release().ptr()),
        names(PyTuple_Pack(sizeof...(keywords), PyUnicode_InternFromString(keywords)...)) {}

  PyObject *const method, *const names;
};

nb::object view_of(PyObject* buffer, Hook& reader) {
  return checked(PyObject_CallOneArg(reader.get().ptr(), buffer));
}

// Below all ranks and tags, unless it is a plain integer.
long number(PyObject* value) { return plain_integer(value).value_or(kNobody - 1); }

PyObject* or_none(PyObject* value) { return number(value) == kAnyone ? Py_None : value; }

struct Comm {
  explicit Comm(nb::handle self) {
    context = state.get(self), group = group_of.get(context);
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

  // Gives null if the method has raised.
  template <class... Values>
  nb::object try_call(const GroupCall& what, Values... values) const {
    PyObject* const all[] = {group.ptr(), values...};
    const std::size_t positional = std::size(all) - PyTuple_GET_SIZE(what.names);
    return nb::steal(PyObject_Vectorcall(what.method, all, positional, what.names));
  }
  template <class... Values>
  nb::object call(const GroupCall& what, Values... values) const {
    nb::object result = try_call(what, values...);
    if (!result) raise_translated(nb::python_error());
    return result;
  }
  // Gives null if the senders have finished, but a thread here has sent since. Python takes that.
  template <class... Values>
  nb::object wait_for_message(const GroupCall& what, nb::handle source, nb::handle tag,
                              Values... values) const {
    if (nb::object result = try_call(what, values...)) return result;
    const nb::python_error cause;
    if (!cause.matches(failures.get()) ||
        !is_true(context.attr("hears_from_itself")(source, tag, cause.value()))) {
      raise_translated(cause);
    }
    return {};
  }
  [[noreturn, gnu::noinline]] void raise_translated(const nb::python_error& cause) const {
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

bool is_small(const Comm& comm, long size) { return size <= number(eager.get(comm.context).ptr()); }

// Returns false, with nothing sent, if it can't leave soon.
bool try_to_send(const Comm& comm, PyObject* data, PyObject* dest, PyObject* tag) {
  static const GroupCall send(comm.group, "send", "tag", "timeout");
  if (is_true(backlog.get(comm.context))) return false;
  if (comm.try_call(send, data, dest, tag, stall.get().ptr())) return true;
  nb::python_error error;
  if (!error.matches(failures.get())) throw error;
  return false;
}

// The same, and also false for a message that is not small.
bool send_small(const Comm& comm, PyObject* buffer, PyObject* dest, PyObject* tag) {
  if (!comm.can_send(dest, tag)) return false;
  const nb::object data = view_of(buffer, readable);
  return is_small(comm, size_of(data)) && try_to_send(comm, data.ptr(), dest, tag);
}

// As in coterie/mpi/_requests.py.
nb::object started(const Comm& comm, nb::handle work, nb::handle finish, bool receives) {
  static PyObject *const active = PyUnicode_InternFromString("_active"), *const none =
                                                                             PyTuple_New(0);
  auto* const type = reinterpret_cast<PyTypeObject*>(request_class.get().ptr());
  nb::object request = checked(PyBaseObject_Type.tp_new(type, none, nullptr));
  nb::setattr(request, active, nb::make_tuple(work, comm.context, finish, receives));
  return request;
}

// `found` is a tuple or an Envelope, either of which starts with the source, the tag and the size.
nb::object describe(PyObject* status, nb::handle found) {
  for (int i = 0; status != Py_None && i < 4; ++i)
    status_fields[i].set(status, i < 3 ? PyStructSequence_GET_ITEM(found.ptr(), i) : Py_False);
  return nb::none();
}

nb::object send(const Comm& comm, const Arguments& given) {
  const auto [buffer, dest, tag] = std::tuple(given[0], given[1], given[2]);
  return send_small(comm, buffer, dest, tag) ? nb::none() : nb::object();
}

nb::object recv(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "recv_into", "tag");
  const auto [buffer, source, tag, status] = std::tuple(given[0], given[1], given[2], given[3]);
  if (!comm.can_receive(source, tag)) return {};
  const nb::object room = view_of(buffer, writable);
  const nb::object found =
      comm.wait_for_message(method, source, tag, room.ptr(), or_none(source), or_none(tag));
  return found ? describe(status, found) : found;
}

nb::object isend(const Comm& comm, const Arguments& given) {
  if (!send_small(comm, given[0], given[1], given[2])) return {};
  return started(comm, no_work.get(), nb::none(), false);
}

nb::object irecv(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "recv_into", "tag", "async_op");
  const auto [buffer, source, tag] = std::tuple(given[0], given[1], given[2]);
  if (!comm.can_receive(source, tag)) return {};
  const nb::object room = view_of(buffer, writable);
  const nb::object work = comm.call(method, room.ptr(), or_none(source), or_none(tag), Py_True);
  return started(comm, work, describe_later.get(), true);
}

nb::object send_object(const Comm& comm, const Arguments& given) {
  static PyObject* const dumps = PyUnicode_InternFromString("dumps");
  const nb::handle dest = given[1], tag = given[2];
  if (!comm.can_send(dest.ptr(), tag.ptr())) return {};
  const nb::object data =
      checked(PyObject_CallMethodOneArg(pickle.get(comm.context).ptr(), dumps, given[0]));
  const bool small = is_small(comm, nb::len(data));
  if (small && try_to_send(comm, data.ptr(), dest.ptr(), tag.ptr())) return nb::none();
  return comm.context.attr(small ? "send_small" : "send")(data, dest, tag);
}

nb::object recv_object(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "recv", "tag", "return_source", "return_tag");
  static PyObject* const load = PyUnicode_InternFromString("load");
  const auto [buffer, source, tag, status] = std::tuple(given[0], given[1], given[2], given[3]);
  if (buffer != Py_None || !comm.can_receive(source, tag)) return {};
  const nb::object taken =
      comm.wait_for_message(method, source, tag, or_none(source), or_none(tag), Py_True, Py_True);
  if (!taken) return {};
  PyObject* const arguments[] = {comm.context.ptr(), taken.ptr(), status};
  return checked(PyObject_VectorcallMethod(load, arguments, std::size(arguments), nullptr));
}

nb::object sendrecv(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "recv_into", "tag");
  const auto [sent, dest, send_tag] = std::tuple(given[0], given[1], given[2]);
  const auto [taken, source, tag, status] = std::tuple(given[3], given[4], given[5], given[6]);
  nb::object room;
  if (number(source) != kNobody || status != Py_None) {
    if (!comm.can_receive(source, tag)) return {};
    room = view_of(taken, writable);
  }
  if (number(dest) != kNobody && !send_small(comm, sent, dest, send_tag)) return {};
  if (!room) return nb::none();
  return describe(status, comm.call(method, room.ptr(), or_none(source), or_none(tag)));
}

nb::object probe(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "probe", "tag");
  const auto [source, tag, status] = std::tuple(given[0], given[1], given[2]);
  if (!comm.can_receive(source, tag)) return {};
  const nb::object found =
      comm.wait_for_message(method, source, tag, or_none(source), or_none(tag));
  if (!found) return {};
  describe(status, found);
  return nb::bool_(true);
}

// Collectives on buffers.

// As in coterie/mpi/_buffers.py.
bool is_in_place(PyObject* buffer) {
  if ((PyList_Check(buffer) || PyTuple_Check(buffer)) && PySequence_Fast_GET_SIZE(buffer) > 0)
    return in_place.get().is(PySequence_Fast_GET_ITEM(buffer, 0));
  return buffer == Py_None || in_place.get().is(buffer);
}

// Null unless it is an Op.
nb::object operator_of(nb::handle op) {
  return op.type().is(op_class.get()) ? state.get(op) : nb::object();
}

nb::object barrier(const Comm& comm, const Arguments&) {
  static const GroupCall method(comm.group, "barrier");
  return comm.call(method);
}

nb::object broadcast(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "broadcast", "root", "out");
  const long root = number(given[1]);
  if (root < 0 || root >= comm.size) return {};
  const nb::object data = view_of(given[0], root == comm.rank ? readable_bytes : writable_bytes);
  if (PyArray_NDIM(as_array(data)) != 1 || !PyArray_ISWRITEABLE(as_array(data))) return {};
  comm.call(method, data.ptr(), given[1], data.ptr());
  return nb::none();
}

nb::object all_reduce(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "all_reduce", "out");
  const nb::object out = view_of(given[1], writable), op = operator_of(given[2]);
  const nb::object x = is_in_place(given[0]) ? out : view_of(given[0], readable);
  if (!op) return {};
  PyArray_Descr* const dtype = PyArray_DESCR(as_array(x));
  if (dtype != PyArray_DESCR(as_array(out)) || !PyArray_SAMESHAPE(as_array(x), as_array(out)) ||
      PySet_Contains(dtypes.get(op).ptr(), reinterpret_cast<PyObject*>(dtype)) != 1) {
    return {};
  }
  comm.call(method, x.ptr(), kernel.get(op).ptr(), out.ptr());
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
  static const GroupCall method(comm.group, "all_gather", "out", "return_counts");
  if (is_in_place(given[0])) return {};
  const nb::object data = view_of(given[0], readable_bytes);
  if (PyArray_NDIM(as_array(data)) > 1) return {};
  const Blocks room(given[1], comm.size, true, kVaries);
  return finish(comm, room, comm.call(method, data.ptr(), room.data, Py_True));
}

template <bool kVaries>
nb::object all_to_all(const Comm& comm, const Arguments& given) {
  static const GroupCall method(comm.group, "all_to_all", "counts", "out", "return_counts");
  if (is_in_place(given[0])) return {};
  const Blocks sent(given[0], comm.size, false, kVaries);
  if (sent.data == Py_None) return {};
  const Blocks room(given[1], comm.size, true, kVaries);
  return finish(comm, room, comm.call(method, sent.data, sent.lengths, room.data, Py_True));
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
  static const GroupCall method(comm.group, "all_gather", "out");
  const nb::object op = operator_of(given[1]);
  const long root = kReduction == kReduce ? number(given[2]) : 0;
  Header own = header_of(given[0]);
  if (!op || own.label == kPickle || root < 0 || root >= comm.size) return {};
  const std::int64_t label =
      ((root * kOps + number(op_number.get(op).ptr())) * kReductions + kReduction) * kForms;
  own.label += label;

  const npy_intp one = 2, all = 2 * comm.size;
  const nb::object sent = checked(PyArray_SimpleNew(1, &one, NPY_INT64)),
                   gathered = checked(PyArray_SimpleNew(1, &all, NPY_INT64));
  std::memcpy(data_of(sent), &own, sizeof own);
  comm.call(method, sent.ptr(), gathered.ptr());
  const std::span headers(reinterpret_cast<const Header*>(data_of(gathered)), comm.size);
  const nb::object function = on_objects.get(op);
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
    {"Isend", call<isend>},
    {"Irecv", call<irecv>},
    {"send", call<send_object>},
    {"recv", call<recv_object>},
    {"Sendrecv", call<sendrecv>},
    {"Probe", call<probe>},
    {"Barrier", call<barrier>},
    {"Bcast", call<broadcast>},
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
