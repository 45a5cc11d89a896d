// The public calls. Each is a native method around a Python function that prepares it, and that
// runs only when the arguments are new or unusual.
#include <Python.h>
#include <structmember.h>

#include "python/group.hpp"

namespace coterie {
namespace {

struct Method {
  PyObject ob_base;
  vectorcallfunc call;
  PyObject* dict;
  PyObject* prepare;
  bool collective;
};

PyTypeObject* group_type;
PyObject *out_name, *timeout_name, *async_name;

// Names in source code are interned, so that only `**kwargs` built at run time needs comparing.
bool is_named(PyObject* name, PyObject* interned) {
  return name == interned ||
         (!PyUnicode_CHECK_INTERNED(name) && PyUnicode_Compare(name, interned) == 0);
}

struct Arguments {
  PyObject* in = nullptr;
  PyObject* out = nullptr;
  Nanos timeout;
  bool async = false;
  bool plain = true;
  Fingerprint key;

  void read(PyObject* const* args, std::size_t count, PyObject* names) {
    key.add(count);
    for (std::size_t i = 1; i < count; ++i) {
      if (i == 1 && PyArray_CheckExact(args[i])) {
        plain = key.add_array(as_array(in = args[i]), NPY_ARRAY_CARRAY_RO);
      } else {
        plain = plain && key.add_value(args[i]);
      }
    }
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
      PyObject* const name = PyTuple_GET_ITEM(names, i);
      PyObject* const value = args[count + i];
      if (name == out_name && PyArray_CheckExact(value)) {
        key.add(name);
        key.add(std::uintptr_t{value == in});
        plain = plain && key.add_array(as_array(out = value), NPY_ARRAY_CARRAY);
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

// A request can be replayed if it uses the caller's arrays as they are, and nothing else.
void remember(Group& group, const Arguments& arguments, const Request& request,
              std::span<PyObject* const> values, PyObject* names) {
  const Piece& piece = request.first;
  if (!arguments.plain || request.finish || !request.rest.empty()) return;
  if (piece.in && piece.in.ptr() != arguments.in) return;
  if (piece.out && piece.out.ptr() != arguments.out) return;
  nb::list strings;
  if (names) strings.append(nb::handle(names));
  for (PyObject* value : values) {
    if (PyUnicode_Check(value)) strings.append(nb::handle(value));
  }
  group.cache.add(
      arguments.key,
      {{}, piece.recipe, piece.native, piece.in.is_valid(), piece.out.is_valid(), strings});
}

std::string describe_refusal(const Method& method, const nb::python_error& error) {
  const nb::handle prepare(method.prepare);
  const nb::str text =
      nb::str("{}(...), refused with {}: {!s:.300}")
          .format(prepare.attr("__name__"), error.type().attr("__name__"), error.value());
  return nb::bytes(text.attr("encode")("utf-8", "replace")).c_str();
}

nb::object invoke(Method& method, PyObject* const* args, std::size_t count, PyObject* names) {
  if (count == 0 || !PyObject_TypeCheck(args[0], group_type) || !nb::inst_ready(args[0])) {
    throw nb::type_error("this method needs a Group");
  }
  const nb::handle self = args[0];
  Group& group = *nb::inst_ptr<Group>(self);
  group.check_open(self);

  Arguments arguments;
  arguments.timeout = group.timeout;
  arguments.key.add(&method);
  Request request;
  try {
    arguments.read(args, count, names);
    if (const auto* entry = arguments.plain ? group.cache.find(arguments.key) : nullptr)
        [[likely]] {
      request.first.recipe = entry->recipe;
      request.first.native = entry->native;
      if (entry->takes_in) request.first.in = nb::borrow(arguments.in);
      if (entry->takes_out) request.first.out = nb::borrow(arguments.out);
    } else {
      request =
          Request::from_python(checked(PyObject_Vectorcall(method.prepare, args, count, names)));
      const std::size_t total = count + (names ? PyTuple_GET_SIZE(names) : 0);
      remember(group, arguments, request, {args, total}, names);
    }
  } catch (const nb::python_error& error) {
    if (method.collective) group.refuse(describe_refusal(method, error));
    throw;
  }
  return group.run(self, request, arguments.timeout, arguments.async);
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
  auto* const type =
      reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());

  module.def("method", [type](nb::callable prepare, bool collective) {
    nb::object object = checked(type->tp_alloc(type, 0));
    Method& method = *reinterpret_cast<Method*>(object.ptr());
    method.call = call;
    method.prepare = prepare.release().ptr();
    method.collective = collective;
    return object.inc_ref(), object;  // it lives for ever, as its address is in caches
  });
}

}  // namespace coterie
