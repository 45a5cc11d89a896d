#include "python/work.hpp"

#include <structmember.h>

#include "os/list.hpp"
#include "python/arguments.hpp"
#include "python/hooks.hpp"
#include "python/signals.hpp"

namespace coterie {
namespace {

constinit Hook work_class("coterie._work", "Work"), failure_class("coterie._work", "Failure"),
    cancellation("coterie._work", "cancellation"), watch("coterie._work", "watch");

class PythonPending final : public Pending {
 public:
  explicit PythonPending(nb::handle object) : object_(nb::borrow(object)) {}

  bool is_done() override { return ask("done"); }
  bool is_cancelled() override { return ask("cancelled"); }
  bool sends() override { return false; }
  bool cancel() override { return ask("cancel"); }
  bool wait(Nanos patience) override {
    return ask("wait", patience == kNever ? HUGE_VAL : patience * 1e-9);
  }
  void hurry() override {}
  bool warn(WaitWarning& warning, Nanos waited) override {
    return ask("warn", nb::cast(&warning, nb::rv_policy::reference), waited * 1e-9);
  }
  nb::object result() override { return object_.attr("result")(); }
  bool withdraw() override { return ask("withdraw"); }
  void claim() override { object_.attr("claim")(); }
  int traverse(visitproc visit, void* state) override { return visit(object_.ptr(), state); }

 private:
  bool ask(const char* method, auto&&... arguments) {
    return is_true(object_.attr(method)(arguments...));
  }

  nb::object object_;
};

struct Work {
  PyObject ob_base;
  Work *previous, *next;
  List<Work>* list;  // `unsettled`, while it is there
  Pending* pending;
  PyObject* outcome;  // once it is settled: the result, or a Failure
  PyObject* weak_references;
  unsigned long settler;  // the thread that is settling or withdrawing it, or 0
  bool failed;
  bool is_claimed;  // the program has seen that it is done, so it can't be withdrawn
  bool is_quiet, is_hurried;
};

// Each has a reference from here, which keeps its arrays alive. A thread of Python's settles them.
List<Work> unsettled;
bool is_watched = false, has_new_work = false;

Work& work_of(nb::handle object) {
  Work& work = *reinterpret_cast<Work*>(object.ptr());
  if (!work.pending) throw nb::type_error("a Work comes from a call with async_op=True");
  return work;
}

void unwatch(Work& work) {
  if (!work.list) return;
  unsettled.erase(work);
  Py_DECREF(&work);
}

void adopt(nb::handle object, std::unique_ptr<Pending> pending, bool promptly) {
  if (!is_watched) watch(nb::none()), is_watched = true;
  Work& work = *reinterpret_cast<Work*>(object.ptr());
  work.pending = pending.release();
  if (promptly) watch(object);
  unsettled.push_back(work), Py_INCREF(&work);
  has_new_work = true;
}

// A lock that a signal's handler can take again. Making a result may run Python code.
class Settling {
 public:
  explicit Settling(Work& work) : work_(work) {
    const unsigned long self = PyThread_get_thread_ident();
    while (work.settler && work.settler != self) {
      Gil gil;
      gil.drop();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      gil.take();
      heed_signals();
    }
    before_ = std::exchange(work.settler, self);
  }
  ~Settling() { work_.settler = before_; }

 private:
  Work& work_;
  unsigned long before_;
};

void set_outcome(Work& work, nb::object outcome, bool failed) {
  work.failed = failed;
  nb::steal(std::exchange(work.outcome, outcome.release().ptr()));
}

// For one that is done.
void settle(Work& work, bool claims) {
  const Settling settling(work);
  Pending& pending = *work.pending;
  if (!work.outcome) {
    const bool is_cancelled = pending.is_cancelled();
    try {
      set_outcome(work, is_cancelled ? cancellation() : pending.result(), is_cancelled);
    } catch (const std::exception& thrown) {
      if (is_interruption(thrown)) throw;  // The result can be asked for again.
      set_current_error();
      const nb::python_error error;
      if (error.traceback()) PyException_SetTraceback(error.value().ptr(), error.traceback().ptr());
      set_outcome(work, failure_class(error.value(), pending.sends(), work.is_quiet), true);
    }
  }
  if (claims) work.is_claimed = true, pending.claim();
  unwatch(work);
}

nb::object peek(Work& work) {
  if (!work.outcome) throw std::logic_error("the result is not there");
  const nb::handle outcome = work.outcome;
  return work.failed ? outcome.attr("throw")() : nb::borrow(outcome);
}

bool poll(Work& work, bool claims) {
  if (work.pending->is_done()) return settle(work, claims), true;
  return false;
}

void hurry(Work& work) {
  if (!std::exchange(work.is_hurried, true)) work.pending->hurry();
}

// A caller that polls moves the call along itself, sooner than the service thread would wake.
bool test(Work& work) {
  if (!work.pending->is_done()) work.pending->advance();
  return poll(work, true) || (hurry(work), false);
}

// For when its waiter goes away. Returns false if the call has to be seen to its end.
bool withdraw(Work& work) {
  const Settling settling(work);
  if (work.is_claimed) return work.pending->is_cancelled();
  if (!work.pending->withdraw()) return false;
  if (work.outcome && work.pending->is_cancelled()) {
    if (work.failed) nb::handle(work.outcome).attr("raised") = true;
    set_outcome(work, cancellation(), true);
  }
  return true;
}

PyObject* wait(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return to_python([&] {
    Work& work = work_of(self);
    const bool is_named = names && PyTuple_GET_SIZE(names) > 0;
    if (count + (names ? PyTuple_GET_SIZE(names) : 0) > 1 ||
        (is_named && PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "timeout"))) {
      throw nb::type_error("wait takes only a timeout");
    }
    if ((count || is_named) && args[0] != Py_None) {
      nb::handle(self).attr("_wait_for")(nb::handle(args[0]));
    } else if (!work.outcome) {
      work.pending->wait(kNever);
    }
    settle(work, true);
    if (work.failed) return peek(work);
    nb::object result = nb::borrow(work.outcome);
    return result;
  });
}

template <auto body>
PyObject* method(PyObject* self, PyObject*) {
  return to_python([&] { return nb::cast(body(work_of(self))); });
}

PyObject* drive(PyObject* self, PyObject* timeout) {
  return to_python([&] { return nb::bool_(work_of(self).pending->wait(parse_timeout(timeout))); });
}

PyObject* warn(PyObject* self, PyObject* arguments) {
  return to_python([&] {
    const nb::handle given = arguments;
    auto& warning = nb::cast<WaitWarning&>(given[0]);
    return nb::bool_(
        work_of(self).pending->warn(warning, parse_timeout(nb::object(given[1]).ptr())));
  });
}

int initialise(PyObject* self, PyObject* arguments, PyObject*) {
  PyObject* const done = to_python([&] {
    if (PyTuple_GET_SIZE(arguments) != 1 || reinterpret_cast<Work*>(self)->pending) {
      throw nb::type_error("a Work comes from a call with async_op=True");
    }
    const nb::handle pending = PyTuple_GET_ITEM(arguments, 0);
    adopt(self, std::make_unique<PythonPending>(pending), is_true(pending.attr("finishes")()));
    return nb::none();
  });
  return nb::steal(done) ? 0 : -1;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  const Work& work = *reinterpret_cast<Work*>(self);
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(work.outcome);
  return work.pending ? work.pending->traverse(visit, arg) : 0;
}

int clear(PyObject* self) {
  Work& work = *reinterpret_cast<Work*>(self);
  Py_CLEAR(work.outcome);
  delete std::exchange(work.pending, nullptr);
  return 0;
}

void deallocate(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  if (reinterpret_cast<Work*>(self)->weak_references) PyObject_ClearWeakRefs(self);
  clear(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"wait", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(wait)),
     METH_FASTCALL | METH_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\n"
     "The call's result, or its error, every time that it is asked for.\n\n"
     "`timeout` bounds this wait only: the call goes on until its own deadline."},
    {"done", method<test>, METH_NOARGS,
     "done($self, /)\n--\n\nWhether the call has finished, failed or been cancelled."},
    {"cancel", method<[](Work& work) {
       return work.pending->is_cancelled() || (!work.pending->is_done() && work.pending->cancel());
     }>,
     METH_NOARGS,
     "cancel($self, /)\n--\n\n"
     "Withdraw a receive or probe that has matched no message. Returns whether it did.\n\n"
     "`wait` then raises concurrent.futures.CancelledError."},
    {"_is_done", method<[](Work& work) { return work.pending->is_done(); }>, METH_NOARGS},
    {"_is_cancelled", method<[](Work& work) { return work.pending->is_cancelled(); }>, METH_NOARGS},
    {"_poll", method<[](Work& work) { return poll(work, false); }>, METH_NOARGS},
    {"_peek", method<peek>, METH_NOARGS},
    {"_withdraw", method<withdraw>, METH_NOARGS},
    {"_hurry", method<[](Work& work) { return hurry(work), nb::none(); }>, METH_NOARGS},
    {"_drive", drive, METH_O},
    {"_warn", warn, METH_VARARGS},
    {},
};
PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Work, weak_references), READONLY}, {}};
PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(PyType_GenericNew)},
    {Py_tp_init, reinterpret_cast<void*>(initialise)},
    {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_clear, reinterpret_cast<void*>(clear)},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {},
};
PyType_Spec spec = {"coterie._native.Work", sizeof(Work), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace

nb::object new_work(std::unique_ptr<Pending> pending) {
  auto* const type = reinterpret_cast<PyTypeObject*>(work_class.get().ptr());
  nb::object work = checked(type->tp_alloc(type, 0));
  adopt(work, std::move(pending), false);
  return work;
}

void disown(nb::handle object) {
  Work& work = work_of(object);
  if (!work.outcome) set_outcome(work, nb::none(), false);
  unwatch(work);
}

void keep_quiet(nb::handle work) { work_of(work).is_quiet = true; }

void bind_work(nb::module_& module) {
  module.attr("Work") = checked(PyType_FromSpec(&spec));
  nb::class_<WaitWarning>(module, "WaitWarning").def(nb::init<>());
  module.def("unsettled_works", [] {
    nb::list works;
    unsettled.for_each([&](Work& work) { works.append(nb::handle(&work.ob_base)); });
    return works;
  });
  module.def("has_had_work",
             [] { return std::exchange(has_new_work, false) || !unsettled.empty(); });
  module.def("stop_watching", [] { return unsettled.empty() && !(is_watched = false); });
  // Their references stay, since the engines of the parent's calls still point to them.
  module.def("forget_works", [] {
    unsettled.for_each([](Work& work) { unsettled.erase(work), work.settler = 0; });
    is_watched = false;
  });

  module.def("completions", Completions::count);
  module.def("add_completion", Completions::add);
  module.def("await_completion", [](std::uint32_t seen, nb::handle timeout) {
    const Nanos deadline = os::now() + std::min(parse_timeout(timeout.ptr()), 3600 * kSecond);
    Gil gil;
    gil.drop();
    Completions::sleep(seen, deadline);
  });
}

}  // namespace coterie
