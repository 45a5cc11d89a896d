// Hands the core's C interface to other adapters.
#include "python/interface.h"

#include "communicator/interface.hpp"
#include "python/group.hpp"
#include "python/signals.hpp"
#include "python/tensors.hpp"

namespace coterie {
namespace {

int check(void* context, coterie_request* request, double seconds) {
  const Nanos waited = seconds * kSecond;
  const bool warns = request && request->warning.is_due(request->task(), waited);
  if (!warns && !is_main_thread()) return false;
  const nb::gil_scoped_acquire gil;
  const nb::handle group = static_cast<PyObject*>(context);
  if (!PythonCaller().may_go_on()) return true;
  try {
    if (warns) nb::inst_ptr<Group>(group)->warn(group, request->task(), request->warning, waited);
  } catch (nb::python_error& interruption) {
    return interruption.restore(), true;
  }
  return false;
}

void set_error(PyObject* self, coterie_request* failed) try {
  const Group& group = *nb::inst_ptr<Group>(self);
  try {
    if (failed->thrown) std::rethrow_exception(failed->thrown);
  } catch (const std::exception&) {
    group.rethrow(self);
  }
  group.raise_for(self, failed->task().failure);
  throw std::runtime_error("the call was withdrawn");
} catch (const std::exception&) {
  set_current_error();
}

PyObject* call(PyObject* function, PyObject* arguments) {
  return to_python([&] {
    Untraced untraced;
    untraced.begin();
    return checked(PyObject_CallObject(function, arguments));
  });
}

const coterie_python kPython = {
    .check = check,
    .is_main_thread = []() -> int { return is_main_thread(); },
    .set_error = set_error,
    .call = call,
};

}  // namespace

void bind_interface(nb::module_& module) {
  module.attr("INTERFACE") = nb::capsule(&kInterface, "coterie.interface");
  module.attr("PYTHON_INTERFACE") = nb::capsule(&kPython, "coterie.python");
  module.def(
      "communicator_of",
      [](Group& group, std::uint8_t origin) {
        return nb::capsule(
            new coterie_communicator{group.core, origin}, "coterie.communicator",
            [](void* each) noexcept { delete static_cast<coterie_communicator*>(each); });
      },
      nb::arg(), nb::arg("kind") = 0);
}

}  // namespace coterie
