// The public calls. Each is a native method around a Python function, which gives it its signature
// and its docstring, and runs only for arguments that the binding can't read itself.
#include "python/method.hpp"

#include <structmember.h>

#include "python/bound_call.hpp"
#include "python/signals.hpp"
#include "python/tensors.hpp"
#include "python/tracers.hpp"

namespace coterie {

PyTypeObject* method_type;

namespace {

PyTypeObject* group_type;

// Returns false if they don't suit the function's signature, or it has parameters with no slot.
[[gnu::always_inline]] inline bool read(const Method& method, PyObject* const* args, int count,
                                        PyObject* names, Arguments& arguments) {
  bool suits = count - 1 <= method.positional;
  unsigned given = 0;
  const auto set = [&](int parameter, PyObject* value) {
    const Slot slot = method.slots[parameter];
    if (slot == kSlots || given & 1 << parameter) [[unlikely]]
      suits = false;
    given |= 1 << parameter;
    if (slot != kSlots) arguments[slot] = value;
  };
  for (int i = 1; i < count && i <= method.positional; ++i) set(i - 1, args[i]);
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
    PyObject* const name = PyTuple_GET_ITEM(names, i);
    const auto end = method.names + method.count;
    auto found = method.names;
    while (found != end && *found != name) ++found;
    // Names in source code are interned, so only `**kwargs` built at run time need comparing.
    if (found == end) [[unlikely]] {
      found = std::find_if(method.names, end,
                           [&](PyObject* each) { return !PyUnicode_Compare(each, name); });
    }
    found == end ? void(suits = false) : set(found - method.names, args[count + i]);
  }
  const unsigned required = (1u << method.required) - 1;
  return suits && (given & required) == required;
}

// Whatever goes wrong in describing the refusal, the call's number must be taken.
void refuse(const Method& method, Group& group, const std::exception& error) {
  std::string text = "a call that was refused";
  try {
    std::optional<nb::python_error> converted;
    if (const auto* bad = dynamic_cast<const BadArgument*>(&error))
      set_in_python(*bad), converted.emplace();
    const auto* raised = converted ? &*converted : dynamic_cast<const nb::python_error*>(&error);
    const nb::object name = nb::handle(method.function).attr("__name__");
    const nb::str words = raised
                              ? nb::str("{}(...), refused with {}: {!s:.300}")
                                    .format(name, raised->type().attr("__name__"), raised->value())
                              : nb::str("{}(...), refused: {}").format(name, error.what());
    text = nb::bytes(words.attr("encode")("utf-8", "replace")).c_str();
  } catch (const std::exception& second) {
    if (is_interruption(second)) throw;
  }
  group.core->refuse(text);
}

// Asking Python would mean a walk along the class's bases.
bool is_group(PyObject* object) {
  static nb::handle last_type;
  if (Py_TYPE(object) != reinterpret_cast<PyTypeObject*>(last_type.ptr())) [[unlikely]] {
    if (!PyObject_TypeCheck(object, group_type)) return false;
    std::exchange(last_type, nb::handle(object).type().inc_ref()).dec_ref();
  }
  return nb::inst_ready(object);
}

// One call of a method, up to the point at which the core has it.
struct Attempt {
  const Method& method;
  Group& group;
  const nb::handle self;
  Nanos timeout = group.core->timeout;
  bool async = false;
  bool has_begun = false;

  // Gives null if an argument needs Python.
  template <class Bound>
  [[gnu::always_inline]] nb::object natively(const Arguments& arguments) {
    if (async) return natively_in_background<Bound>(arguments);
    Bound call;
    if (!bind(call, arguments)) return {};
    call.request.timeout = timeout, has_begun = true;
    return call.run(group, self);
  }

  template <class Bound>
  [[gnu::noinline]] nb::object natively_in_background(const Arguments& arguments) {
    auto call = std::make_unique<Bound>();
    return bind(*call, arguments) ? make(std::move(call)) : nb::object();
  }

  template <class Bound>
  bool bind(Bound& call, const Arguments& arguments) {
    if constexpr (std::is_same_v<Bound, BoundCollective>) call.method = &method;
    return call.bind(method.kind, arguments, group.core->planner());
  }

  // The function gives a prepared call, or another function that makes the call itself.
  [[gnu::noinline]] nb::object through_python(PyObject* const* args, std::size_t count,
                                              PyObject* names) {
    Untraced untraced;
    untraced.begin();
    const nb::object made = checked(PyObject_Vectorcall(method.function, args, count, names));
    if (nb::isinstance<Prepared>(made)) return make(nb::inst_ptr<Prepared>(made)->take());
    has_begun = true;
    return made(self, timeout, async);
  }

  nb::object make(std::unique_ptr<BoundCall> call) {
    call->task().timeout = timeout;
    if (!async) return has_begun = true, call->run(group, self);
    BoundCall& adopted = *call;
    adopted.adopt(self);
    return make_work(std::move(call), [&] { has_begun = true, adopted.begin(); });
  }
};

[[gnu::always_inline]] inline nb::object make_call(const Method& method, Group& group,
                                                   PyObject* const* args, std::size_t count,
                                                   PyObject* names) {
  Attempt attempt{method, group, args[0]};
  try {
    Arguments arguments{};
    const bool suits = read(method, args, count, names, arguments);
    if (!arguments.is_none(kTimeout)) attempt.timeout = parse_timeout(arguments[kTimeout]);
    if (arguments[kAsync]) attempt.async = is_true(arguments[kAsync]);
    nb::object result;
    if (suits && method.kind != Kind::kOther) [[likely]] {
      result = method.collective ? attempt.natively<BoundCollective>(arguments)
                                 : attempt.natively<BoundMessage>(arguments);
    }
    return result ? std::move(result) : attempt.through_python(args, count, names);
  } catch (const std::exception& error) {
    if (method.collective && !attempt.has_begun && !is_interruption(error))
      refuse(method, group, error);
    group.rethrow(args[0]);
  }
}

[[gnu::noinline]] void break_off(const Method& method, Group& group, std::uint64_t call,
                                 const char* why) {
  const nb::str name(nb::handle(method.function).attr("__name__"));
  group.core->break_off(call, std::string(name.c_str()) + "(...)", why);
}

[[gnu::hot]] nb::object invoke(Method& method, PyObject* const* args, std::size_t count,
                               PyObject* names) {
  if (count == 0 || !is_group(args[0])) throw nb::type_error("this method needs a Group");
  Group& group = *nb::inst_ptr<Group>(args[0]);
  if (tracers::may_be_active()) [[unlikely]] {
    if (nb::object result = tracers::intercept(method.function, args, count, names)) return result;
  }
  group.check_open(args[0]);
  // A collective can't be undone. If the caller doesn't get its result and makes it again, that
  // would pair with the other ranks' next call, so the group must fail instead.
  const std::uint64_t number = group.core->next_call();
  if (group.unclaimed && method.collective) [[unlikely]] {
    break_off(method, group, number,
              "the await of an earlier collective was cancelled. A collective can't be taken back, "
              "so keep its Work, and wait for that before the next one");
  }
  try {
    nb::object result = make_call(method, group, args, count, names);
    if (method.collective) heed_signals();
    return result;
  } catch (const std::exception& error) {
    if (method.collective) {
      if_interrupted(error, [&] { break_off(method, group, number, kInterrupted); });
    }
    throw;
  }
}

PyObject* call(PyObject* method, PyObject* const* args, std::size_t flags, PyObject* names) {
  return to_python([&] {
    return invoke(*reinterpret_cast<Method*>(method), args, PyVectorcall_NARGS(flags), names);
  });
}

PyObject* bind(PyObject* method, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(method, instance) : Py_NewRef(method);
}

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, call), READONLY},
    {"__dictoffset__", T_PYSSIZET, offsetof(Method, dict), READONLY},
    {},
};
PyGetSetDef attributes[] = {{"__dict__", PyObject_GenericGetDict}, {}};
PyType_Slot slots[] = {
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
    {Py_tp_members, members},
    {Py_tp_getset, attributes},
    {},
};
// The method-descriptor flag lets the interpreter call it without making a bound method.
PyType_Spec spec = {"coterie._native.Method", sizeof(Method), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                        Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    slots};

}  // namespace

bool Method::parse(PyObject* const* args, int given, PyObject* keywords,
                   Arguments& arguments) const {
  return read(*this, args, given, keywords, arguments);
}

nb::object Method::ask_python(nb::handle self, const Arguments& arguments) const {
  nb::dict given;
  for (int i = 0; i < count; ++i) {
    if (arguments[slots[i]]) given[names[i]] = nb::handle(arguments[slots[i]]);
  }
  return nb::handle(function)(self, **given);
}

void bind_methods(nb::module_& module) {
  group_type = reinterpret_cast<PyTypeObject*>(nb::type<Group>().ptr());
  method_type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());

  module.attr("Method") = nb::handle(reinterpret_cast<PyObject*>(method_type));

  module.def(
      "method",
      [](nb::callable function, nb::handle kind, bool collective) {
        nb::object object = checked(method_type->tp_alloc(method_type, 0));
        Method& method = *reinterpret_cast<Method*>(object.ptr());
        method.call = call;
        method.kind = kind.is_none() ? Kind::kOther : kind_named(kind);
        method.collective = collective;
        const nb::object code = function.attr("__code__"), defaults = function.attr("__defaults__");
        method.positional = nb::cast<int>(code.attr("co_argcount")) - 1;
        method.required = method.positional - (defaults.is_none() ? 0 : nb::len(defaults));
        method.count = method.positional + nb::cast<int>(code.attr("co_kwonlyargcount"));
        if (method.count > Method::kMostParameters) throw nb::type_error("too many parameters");
        for (int i = 0; i < method.count; ++i) {
          method.names[i] = nb::object(code.attr("co_varnames")[i + 1]).release().ptr();
          method.slots[i] = slot_named(method.names[i]);
        }
        method.function = function.release().ptr();
        return object.inc_ref(), object;  // it lives for ever, as calls under way point to it
      },
      nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace coterie
