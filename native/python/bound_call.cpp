#include "python/bound_call.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

namespace coterie {
namespace {

constexpr std::size_t kLongestArguments = 300;

// prepare(planner, call, **arguments). It is on the path of every round, so it reads them itself.
PyObject* prepare(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return to_python([&] {
    if (count != 2) throw nb::type_error("prepare takes a planner, a name, and keywords");
    const Planner& planner = *nb::cast<const BoundPlanner&>(nb::handle(args[0])).planner;
    const Kind kind = kind_named(args[1]);
    Prepared prepared;
    if (action_of(kind) == Action::kCollective) {
      prepared.call = std::make_unique<BoundCollective>();
    } else {
      prepared.call = std::make_unique<BoundMessage>();
    }
    BoundCall& call = *prepared.call;
    Arguments arguments{};
    nb::handle words;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
      const nb::handle name = PyTuple_GET_ITEM(names, i), value = args[count + i];
      if (const Slot slot = slot_named(name.ptr()); slot != kSlots) {
        arguments[slot] = value.ptr();
      } else if (const auto extra = nb::cast<std::string_view>(name); value.is_none()) {
        continue;
      } else if (extra == "words") {
        words = value;
      } else if (extra == "raw") {
        call.raw = nb::cast<bool>(value);
      } else if (extra == "finish" || extra == "descriptor" || extra == "numbers") {
        (extra == "finish"    ? call.finish
         : extra == "numbers" ? call.numbers
                              : call.descriptor) = nb::borrow(value);
      } else {
        throw nb::type_error("prepare has no such keyword");
      }
    }
    call.operands.converts = true;
    if (!call.bind(kind, arguments, planner)) throw nb::type_error("these arguments suit no call");
    call.operands.keep(nb::borrow(args[0]));
    call.operands.hold();
    if (words) relabel(call.task(), words);
    return nb::cast(std::move(prepared));
  });
}

PyMethodDef prepare_method = {"prepare",
                              reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(prepare)),
                              METH_FASTCALL | METH_KEYWORDS};

}  // namespace

Kind kind_named(nb::handle name) {
  const auto names = kind_names();
  const auto found = std::ranges::find(names, nb::cast<std::string_view>(name));
  if (found == names.end()) throw nb::value_error("there is no such call");
  return static_cast<Kind>(found - names.begin());
}

void relabel(Task& task, nb::handle words) {
  const nb::object name = words[0], given = words[1], agreed = words[2];
  const auto arguments = nb::cast<std::string_view>(given);
  task.summary.kind = kind_named(name);
  task.words.assign(nb::cast<std::string_view>(name))
      .append("(")
      .append(arguments.substr(0, kLongestArguments));
  task.words += arguments.size() > kLongestArguments ? "...)" : ")";
  Hash hash;
  hash.add_bytes(nb::cast<std::string_view>(name));
  task.signature =
      hash.add_bytes(agreed.is_none() ? arguments : nb::cast<std::string_view>(agreed)).value();
}

std::unique_ptr<BoundCall> Prepared::take() {
  if (!call) throw std::logic_error("this call has been made already");
  return std::move(call);
}

void BoundCall::set_descriptor(Call& call) const {
  if (!descriptor) [[likely]]
    return;
  const auto bytes = nb::cast<nb::bytes>(descriptor);
  call.descriptor = {bytes.c_str(), bytes.size()};
}

nb::object BoundCall::result() {
  if (group().core->is_inherited()) group().check_open(group_);
  struct Making {
    int& depth;
    ~Making() { --depth; }
  } making{++making_};
  try {
    group().raise_for(group_, task().failure);
    return make_result(group_);
  } catch (const BadArgument& error) {
    throw_in_python(error);
  }
}

void BoundCall::release() {
  if (making_ > 0 || !task().is_done()) return;
  operands.clear();
  finish.reset(), memory_.reset();
}

void bind_prepared(nb::module_& module) {
  nb::class_<Prepared>(module, "Prepared");
  module.attr("prepare") = checked(PyCFunction_New(&prepare_method, nullptr));
  nb::list names;
  for (const std::string_view name : kind_names()) names.append(name);
  module.attr("CALLS") = nb::tuple(names);
}

}  // namespace coterie
