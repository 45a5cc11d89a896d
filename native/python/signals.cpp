#include "python/signals.hpp"

namespace coterie {

bool is_interruption(const std::exception& error) {
  if (dynamic_cast<const Interruption*>(&error)) return true;
  const auto* const raised = dynamic_cast<const nb::python_error*>(&error);
  // The core's own errors have no traceback yet.
  if (!raised || !is_main_thread() || !raised->traceback()) return false;
  try {
    const nb::object signals = nb::module_::import_("coterie._system.signals");
    return nb::cast<bool>(signals.attr("is_interruption")(raised->value()));
  } catch (nb::python_error& second) {
    throw Interruption(std::move(second));
  }
}

bool is_main_thread() {
  // The thread that forks is the child's main one.
  thread_local unsigned known_at = ~0u;
  thread_local bool is_main;
  if (std::exchange(known_at, os::fork_count) != os::fork_count) {
    is_main = PyThread_get_thread_native_id() == static_cast<unsigned long>(getpid());
  }
  return is_main;
}

}  // namespace coterie
