// The public calls. Each is a native method around a Python function that prepares it, and that
// runs only when the arguments are new or unusual.
#include "python/method.hpp"

#include <structmember.h>

#include "python/group.hpp"
#include "python/signals.hpp"
#include "python/tensors.hpp"

namespace coterie {

PyTypeObject* method_type;

namespace {

PyTypeObject* group_type;
PyObject *out_name, *timeout_name, *async_name;

// Names in source code are interned, so that only `**kwargs` built at run time needs comparing.
bool is_named(PyObject* name, PyObject* interned) {
  return name == interned ||
         (!PyUnicode_CHECK_INTERNED(name) && PyUnicode_Compare(name, interned) == 0);
}

std::size_t count_of(PyObject* names) { return names ? PyTuple_GET_SIZE(names) : 0; }

struct Arguments {
  Arguments(const Method& method, const Group& group)
      : timeout(group.timeout), heeds_autograd(!method.ignores_autograd) {
    key.add(&method);
  }

  PyObject* in = nullptr;
  PyObject* out = nullptr;
  Nanos timeout;
  const bool heeds_autograd;
  bool async = false;
  bool plain = true;
  Tensor in_tensor, out_tensor;
  Fingerprint key;

  bool has_tensors() const { return in_tensor.is_read() || out_tensor.is_read(); }

  [[gnu::always_inline]] void read(PyObject* const* args, std::size_t count, PyObject* names) {
    key.add(count);
    for (std::size_t i = 1; i < count; ++i) {
      if (i == 1 && PyArray_CheckExact(args[i])) {
        plain = key.add_array(as_array(in = args[i]), NPY_ARRAY_CARRAY_RO);
      } else if (i == 1 && is_tensor(args[i])) {
        plain = in_tensor.read(in = args[i], heeds_autograd, key);
      } else {
        plain = plain && key.add_value(args[i]);
      }
    }
    for (std::size_t i = 0; i < count_of(names); ++i) {
      PyObject* const name = PyTuple_GET_ITEM(names, i);
      PyObject* const value = args[count + i];
      if (name == out_name && PyArray_CheckExact(value)) {
        key.add(name);
        if ((out = value) == in) {
          key.add_same();
          plain = plain && PyArray_ISWRITEABLE(as_array(out));
        } else {
          plain = plain && key.add_array(as_array(out), NPY_ARRAY_CARRAY);
        }
      } else if (name == out_name && is_tensor(value)) {
        key.add(name);
        if ((out = value) == in) {
          key.add_same();
          out_tensor = in_tensor;
        } else {
          plain = plain && out_tensor.read(value, heeds_autograd, key);
        }
      } else if (is_named(name, timeout_name)) {
        if (value != Py_None) timeout = parse_timeout(value);
      } else if (is_named(name, async_name)) {
        const int truth = PyObject_IsTrue(value);
        if (truth < 0) throw nb::python_error();
        async = truth;
      } else {
        key.add(name);
        plain = plain && key.add_value(value);
      }
    }
    plain = plain && key.is_whole();
  }
};

bool is_same(nb::handle array, PyObject* argument, const Tensor& tensor) {
  return tensor.is_read() ? tensor.is_all_of(array) : array.ptr() == argument;
}

nb::object stand_in_dtype(nb::handle array, const Tensor& tensor) {
  if (!array || !tensor.is_read()) return {};
  return nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(as_array(array))));
}

// A request can be replayed if it uses the caller's arrays as they are, and nothing else.
void remember(Group& group, const Arguments& arguments, const Request& request,
              std::span<PyObject* const> values, PyObject* names) {
  const Piece& piece = request.first;
  if (!arguments.plain || !request.rest.empty()) return;
  if (PyObject* const finish = request.finish.ptr()) {
    if (!arguments.has_tensors()) return;
    if (finish != torch.owner && Py_TYPE(finish) != torch.wrapper) return;
  }
  if (piece.in && !is_same(piece.in, arguments.in, arguments.in_tensor)) return;
  if (piece.out && !is_same(piece.out, arguments.out, arguments.out_tensor)) return;
  nb::list strings;
  if (names) strings.append(nb::handle(names));
  for (PyObject* value : values) {
    if (PyUnicode_Check(value)) strings.append(nb::handle(value));
  }
  group.cache.add(arguments.key, {{},
                                  piece.recipe,
                                  piece.native,
                                  piece.in.is_valid(),
                                  piece.out.is_valid(),
                                  strings,
                                  stand_in_dtype(piece.in, arguments.in_tensor),
                                  stand_in_dtype(piece.out, arguments.out_tensor),
                                  request.finish});
}

// Replaces a known call's tensors by arrays.
[[gnu::noinline]] void stand_in(const RecipeCache::Entry& entry, const Arguments& arguments,
                                Request& request) {
  Piece& piece = request.first;
  if (entry.out_dtype) piece.out = arguments.out_tensor.view(entry.out_dtype);
  if (entry.in_dtype) {
    const bool in_place = entry.out_dtype && arguments.in == arguments.out;
    piece.in = in_place ? piece.out : arguments.in_tensor.view(entry.in_dtype);
  }
  request.gives_owner = entry.finish.ptr() == torch.owner;
  if (!request.gives_owner) request.finish = entry.finish;
  // Last, since torch may let another thread run, which may replace the entry.
  if (arguments.out_tensor.is_read() && arguments.heeds_autograd)
    arguments.out_tensor.mark_written();
}

// Inlined, since this is the whole of a known call's way to its recipe.
[[gnu::always_inline]] inline void prepare(Method& method, Group& group, const Arguments& arguments,
                                           PyObject* const* args, std::size_t count,
                                           PyObject* names, Request& request, Untraced& untraced) {
  if (const auto* entry = arguments.plain ? group.cache.find(arguments.key) : nullptr) [[likely]] {
    request.first.recipe = entry->recipe;
    request.first.native = entry->native;
    if (entry->takes_in) request.first.in = nb::borrow(arguments.in);
    if (entry->takes_out) request.first.out = nb::borrow(arguments.out);
    if (arguments.has_tensors()) [[unlikely]]
      stand_in(*entry, arguments, request);
    return;
  }
  untraced.begin();
  request = Request::from_python(checked(PyObject_Vectorcall(method.prepare, args, count, names)));
  remember(group, arguments, request, {args, count + count_of(names)}, names);
}

// Prepares the call with a plain stand-in for `x`, if Python has one.
bool prepare_simplified(Method& method, Group& group, PyObject* const* args, std::size_t count,
                        PyObject* names, Request& request, Untraced& untraced) {
  std::array<PyObject*, 12> values;
  if (count + count_of(names) > values.size()) return false;
  std::copy_n(args, count + count_of(names), values.begin());
  for (std::size_t i = 0; i < count_of(names); ++i) {
    if (is_named(PyTuple_GET_ITEM(names, i), out_name) && args[count + i] != Py_None) return false;
  }
  untraced.begin();
  const nb::object simple = nb::handle(method.simplify)(nb::handle(values[1]));
  if (simple.is_none()) return false;
  const auto stand_ins = nb::cast<nb::tuple>(simple);
  values[1] = stand_ins[0].ptr();

  Arguments arguments(method, group);
  arguments.read(values.data(), count, names);
  if (!arguments.plain) return false;
  prepare(method, group, arguments, values.data(), count, names, request, untraced);
  if (request.finish) return false;
  request.finish = stand_ins[1];
  return true;
}

// Whatever goes wrong in describing the refusal, the call's number must be taken.
void refuse(const Method& method, Group& group, const std::exception& error) {
  std::string text = "a call that was refused";
  try {
    const auto* raised = dynamic_cast<const nb::python_error*>(&error);
    const nb::object name = nb::handle(method.prepare).attr("__name__");
    const nb::str words = raised
                              ? nb::str("{}(...), refused with {}: {!s:.300}")
                                    .format(name, raised->type().attr("__name__"), raised->value())
                              : nb::str("{}(...), refused: {}").format(name, error.what());
    text = nb::bytes(words.attr("encode")("utf-8", "replace")).c_str();
  } catch (const std::exception& second) {
    if (is_interruption(second)) throw;
  }
  group.refuse(text);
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

[[gnu::always_inline]] inline nb::object make_call(Method& method, Group& group,
                                                   PyObject* const* args, std::size_t count,
                                                   PyObject* names) {
  const nb::handle self = args[0];
  Arguments arguments(method, group);
  Untraced untraced;
  Request request;
  try {
    arguments.read(args, count, names);
    const bool simplified =
        !arguments.in && method.simplify && count > 1 &&
        prepare_simplified(method, group, args, count, names, request, untraced);
    if (!simplified) [[likely]]
      prepare(method, group, arguments, args, count, names, request, untraced);
  } catch (const std::exception& error) {
    if (method.collective && !is_interruption(error)) refuse(method, group, error);
    throw;
  }
  if (!request.first.native) [[unlikely]] {
    return request.finish(self, arguments.timeout, arguments.async);
  }
  return group.run(self, request, arguments.timeout, arguments.async);
}

[[gnu::noinline]] void break_off(const Method& method, Group& group, std::uint64_t call,
                                 const char* why) {
  const nb::str name(nb::handle(method.prepare).attr("__name__"));
  group.break_off(call, std::string(name.c_str()) + "(...)", why);
}

nb::object invoke(Method& method, PyObject* const* args, std::size_t count, PyObject* names) {
  if (count == 0 || !is_group(args[0])) throw nb::type_error("this method needs a Group");
  Group& group = *nb::inst_ptr<Group>(args[0]);
  group.check_open(args[0]);
  // A collective can't be undone. If the caller doesn't get its result and makes it again, that
  // would pair with the other ranks' next call, so the group must fail instead.
  const std::uint64_t number = group.next_call();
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
  try {
    return invoke(*reinterpret_cast<Method*>(method), args, PyVectorcall_NARGS(flags), names)
        .release()
        .ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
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

void bind_methods(nb::module_& module) {
  group_type = reinterpret_cast<PyTypeObject*>(nb::type<Group>().ptr());
  out_name = PyUnicode_InternFromString("out");
  timeout_name = PyUnicode_InternFromString("timeout");
  async_name = PyUnicode_InternFromString("async_op");
  method_type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());

  module.def(
      "method",
      [](nb::callable function, bool collective, nb::object simplify) {
        nb::object object = checked(method_type->tp_alloc(method_type, 0));
        Method& method = *reinterpret_cast<Method*>(object.ptr());
        method.call = call;
        method.prepare = function.release().ptr();
        method.simplify = simplify.is_none() ? nullptr : simplify.release().ptr();
        method.collective = collective;
        return object.inc_ref(), object;  // it lives for ever, as its address is in caches
      },
      nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace coterie
