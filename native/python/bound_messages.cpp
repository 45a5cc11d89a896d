// The arguments and results of send, recv and probe.
#include "python/bound_call.hpp"
#include "python/hooks.hpp"
#include "python/signals.hpp"

namespace coterie {
namespace {

using enum Kind;

constinit Hook take("coterie._arrivals", "take");
constinit Hook take_bytes("coterie._arrivals", "take_bytes");

PyStructSequence_Field envelope_fields[] = {
    {"source", "the rank that sent the message"},
    {"tag", "its tag"},
    {"nbytes", "its size in bytes"},
    {"shape", "its shape, or None for an object"},
    {"dtype", "the name of its dtype, or None for an object"},
    {},
};
PyStructSequence_Desc envelope_description = {
    "coterie.Envelope",
    "What a probe finds. It is the tuple (source, tag), and has more attributes.", envelope_fields,
    2};
PyTypeObject* envelope_type;

}  // namespace

COTERIE_HOT bool BoundMessage::bind(Kind kind, const Arguments& arguments, const Planner& planner) {
  Call& call = request.call;
  call.kind = kind;
  set_descriptor(call);
  const bool is_send = action_of(kind) == Action::kSend;
  PyObject* const given = arguments[kInput];
  if (kind == kSend && PyBytes_CheckExact(given)) {
    operands.read_bytes(nb::borrow(given), call.in);
  } else if (kind == kSend && !operands.read(given, call.in, {"x"})) {
    return false;
  }
  call.loose = kind == kRecv && given;  // It is recv_into.
  if (call.loose && !operands.read_out(given, call.out, target_, {"buffer"})) return false;
  if (!arguments.is_none(kOutput) &&
      !operands.read_out(arguments[kOutput], call.out, target_, {"out"}))
    return false;
  call.peer = is_send                    ? arguments.rank("dst", planner.size)
              : arguments.is_none(kPeer) ? -1
                                         : arguments.rank("src", planner.size);
  call.any_tag = !is_send && (arguments[kNumber] ? arguments[kNumber] == Py_None : kind == kProbe);
  if (!call.any_tag) call.tag = arguments.integer("tag", 0);
  call.synchronous = is_send && arguments.flag(kFlag, "synchronous");
  polls_ = kind == kProbe && arguments.flag(kFlag, "poll");
  require(!polls_ || !arguments[kAsync] || !is_true(arguments[kAsync]),
          "a poll returns at once, and can't have async_op=True");
  with_source_ = arguments.flag(kWithCounts, "return_source");
  with_tag_ = arguments.flag(kWithTag, "return_tag");
  if (kind == kSendObject)
    operands.read_bytes(pickle(arguments[kInput], {"obj"}, planner), call.in);
  prepare(call.in.size, [&] { request.prepare(planner.size); });
  return true;
}

COTERIE_HOT nb::object BoundMessage::run(Group& group, nb::handle self) {
  const bool is_send = sends(), is_interruptible = is_main_thread();
  if (is_send) heed_signals();
  request.needs_commit = is_send && is_interruptible;
  if (polls_) {
    group.core->poll(request);
    if (request.cancelled) return nb::none();
  } else {
    Waiter waiter(group, self, request, &operands);
    const bool finished = group.core->run(request, waiter);
    waiter.resume();
    if (!finished) throw Interruption();
  }
  try {
    if (request.failure) [[unlikely]]
      group.raise_for(self, request.failure);
    nb::object result = make_result(self);
    if (!is_send) heed_signals();
    if (is_interruptible && std::max(request.size, request.arrived_size) >= kLargeCall) {
      auto large = std::make_unique<std::tuple<Operands, nb::object, Staging>>();
      auto& [kept, memory, staging] = *large;
      kept.swap(operands), memory = std::move(memory_), staging = std::move(request.staging);
      destroy_after_return(std::move(large));
    }
    return result;
  } catch (const std::exception& error) {
    // A message that can't be unpickled is used up, or it would block those behind it for ever.
    if_interrupted(error, [&] { group.core->withdraw(request, moved()); });
    throw;
  }
}

void BoundMessage::begin() {
  heed_signals();  // First, since a send can't be taken back once it has left.
  Waiter waiter(group(), group_, request, nullptr);
  if (!group().core->start(request, waiter)) throw Interruption();
}

nb::object BoundMessage::make_result(nb::handle self) {
  nb::object result = nb::none();
  if (request.call.kind == kProbe) {
    result = envelope();
  } else if (request.call.loose) {
    request.check_fit();
    request.finish_loose();
    result_in(target_, request.call.out);  // A tensor may have moved meanwhile.
    result = nb::make_tuple(request.member, request.tag, request.arrived_size);
  } else if (!sends()) {
    request.check_fit();
    result = value(self);
    if (with_source_ && with_tag_) {
      result = nb::make_tuple(result, request.member, request.tag);
    } else if (with_source_ || with_tag_) {
      result = nb::make_tuple(result, with_tag_ ? request.tag : request.member);
    }
  }
  return result;
}

nb::object BoundMessage::value(nb::handle self) {
  const Call& call = request.call;
  if (request.own) arrived_ = request.own.get(), memory_ = owner_of(std::move(request.own));
  if (!memory_) return result_in(target_, call.out);
  const std::size_t size = request.arrived_size;
  if (call.kind == kRecvObject)
    return unpickle(memory_, arrived_, size, nb::inst_ptr<Group>(self)->core->planner());
  if (!raw && !call.out) {
    if (nb::object found = unpack(request.arrived, memory_, arrived_, size, std::nullopt))
      return found;
  }
  const nb::bytes described(request.arrived.data(), request.arrived.size());
  const nb::object data = bytes_in(memory_, arrived_, size);
  if (raw) return nb::make_tuple(described, data);
  if (!call.out) return take(self, described, data, request.member);
  // What came is not the array that it describes, but the offer of one that is on a GPU.
  const nb::object bytes = take_bytes(self, described, data, request.member);
  require(bytes_of(bytes).size() == call.out.size,
          "what arrived is shorter or longer than it says");
  call.out.unpack(data_of(bytes));
  return result_in(target_, call.out);
}

nb::object BoundMessage::envelope() const {
  const descriptor::Fields fields(request.arrived);
  nb::object shape = nb::none(), dtype = nb::none();
  if (fields.mark != descriptor::kObject) {
    shape = checked(PyTuple_New(fields.shape.size()));
    for (std::size_t axis = 0; axis < fields.shape.size(); ++axis) {
      PyTuple_SET_ITEM(shape.ptr(), axis, nb::int_(fields.shape[axis]).release().ptr());
    }
    dtype = nb::str(fields.name.data(), fields.name.size());
  }
  const std::size_t size = fields.mark == descriptor::kDense ? fields.size : request.arrived_size;
  nb::object values[] = {nb::int_(request.member), nb::int_(request.tag), nb::int_(size), shape,
                         dtype};
  nb::object found = checked(PyStructSequence_New(envelope_type));
  for (std::size_t i = 0; i < std::size(values); ++i) {
    PyStructSequence_SET_ITEM(found.ptr(), i, values[i].release().ptr());
  }
  return found;
}

void bind_envelope(nb::module_& module) {
  envelope_type = PyStructSequence_NewType(&envelope_description);
  if (!envelope_type) throw nb::python_error();
  module.attr("Envelope") = nb::handle(reinterpret_cast<PyObject*>(envelope_type));
}

}  // namespace coterie
